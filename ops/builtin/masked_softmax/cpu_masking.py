"""From scores to logits, and the softmax of one row: what the two masked kernels share."""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_softmax.definition import FILLS, ZEROES
from opwright.ops.kernel import jit, simd
from opwright.ops.kernel.memory import fill, prefetch
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd import VECTOR_BYTES
from opwright.ops.kernel.simd_math import (
    EXP_UNDERFLOW,
    INFINITY,
    LANES,
    ONE,
    ZERO,
    exp,
    larger,
    largest,
    total,
)

_SCORES, _BIAS = map(FILLS.index, ("scores", "bias"))
_NOTHING, _NAN_ROWS = map(ZEROES.index, ("nothing", "nan_rows"))


class Masking(NamedTuple):
    scale: np.float32
    invert: bool
    replaces_score: bool
    score_fill: np.float32
    replaces_bias: bool
    bias_fill: np.float32
    zeroes_masked_rows: bool
    zeroes_nan_rows: bool


class Row(NamedTuple):
    """One row of an input. That of an absent input has no data."""

    data: Array
    start: int
    step: int
    """1, or 0 if one element is repeated."""


@jit
def masking_of(scale: Any, fill_value: Any, invert: int, fills: int, zeroes: int) -> Masking:
    bias_fill = fill_value if fills == _BIAS else ZERO
    return Masking(
        scale,
        invert != 0,
        fills != _BIAS,
        fill_value,
        fills != _SCORES,
        bias_fill,
        zeroes != _NOTHING,
        zeroes == _NAN_ROWS,
    )


@jit_inline
def logits_of(masking: Masking, scores: Any, is_masked: Any, bias: Any) -> Any:
    kept_scores = simd.select(is_masked & masking.replaces_score, masking.score_fill, scores)
    return kept_scores + simd.select(is_masked & masking.replaces_bias, masking.bias_fill, bias)


@jit_inline
def gives_zeros(masking: Masking, weight_total: Any) -> Any:
    """Whether a row is replaced by zeros. Only one that is all -inf has weights that total 0."""
    is_nan = weight_total != weight_total
    return ((weight_total == ZERO) & masking.zeroes_masked_rows) | (
        is_nan & masking.zeroes_nan_rows
    )


@jit_inline
def read(row: Row, column: int, count: int) -> Any:
    """A vector from a row, of which only the first `count` lanes need mean anything."""
    if row.step:
        return simd.load_first(row.data, row.start + column, LANES, count)
    return simd.first_everywhere(simd.load_first(row.data, row.start, LANES, 1))


@jit_inline
def _unmasked_span(mask: Row, invert: bool, length: int) -> tuple[int, int]:
    """Columns outside this range are all masked. It starts at a multiple of the vector's width."""
    first, stop = length, 0
    for column in range(0, length, VECTOR_BYTES):
        count = length - column
        flags = simd.load_first(mask.data, mask.start + column, VECTOR_BYTES, count)
        is_kept = (flags == invert) & simd.first_lanes(count, VECTOR_BYTES)
        if simd.any_lane(is_kept):
            first = min(first, column + simd.first_true(is_kept))
            stop = column + simd.last_true(is_kept) + 1
    return (first & -LANES, min((stop + LANES - 1) & -LANES, length)) if stop else (0, 0)


@jit_inline
def _row_logits(masking: Masking, x: Row, mask: Row, bias: Row, column: int, count: int) -> Any:
    scores = read(x, column, count) * masking.scale
    offsets = read(bias, column, count) if bias.data.size else simd.splat(ZERO, LANES)
    if mask.data.size:
        return logits_of(masking, scores, read(mask, column, count) ^ masking.invert, offsets)
    return scores + offsets


@jit_inline
def softmax_row(
    out: Array, start: int, length: int, work: Array, masking: Masking, x: Row, mask: Row, bias: Row
) -> None:
    """Write `out[start : start + length]`. `work` is float32, with a vector to spare."""
    # Where the fill replaces everything, masked runs at either end are one value: x is not read.
    first, stop = 0, length
    if mask.data.size and mask.step and masking.replaces_score:  # noqa: SIM102
        if masking.replaces_bias or not bias.data.size:
            first, stop = _unmasked_span(mask, masking.invert, length)
    outside = length - (stop - first)
    whole = stop - (stop - first) % LANES

    peaks = simd.splat(masking.score_fill if outside else -INFINITY, LANES)
    peaks = larger(peaks, -INFINITY)
    for column in range(first, whole, LANES):
        logits = _row_logits(masking, x, mask, bias, column, LANES)
        simd.store(work, column, logits)
        peaks = larger(logits, peaks)
    if whole < stop:
        logits = _row_logits(masking, x, mask, bias, whole, stop - whole)
        logits = simd.select(simd.first_lanes(stop - whole, LANES), logits, -INFINITY)
        simd.store(work, whole, logits)
        peaks = larger(logits, peaks)
    peak = largest(peaks)
    peak = ZERO if peak == -INFINITY else peak

    totals = simd.splat(ZERO, LANES)
    for column in range(first, stop, LANES):
        prefetch(x.data, x.start + length + column, 1)  # the next row, behind the arithmetic
        weights = exp(simd.load(work, column, LANES) - peak)
        simd.store(work, column, weights)
        totals = totals + weights
    outer_weight = exp(simd.splat(masking.score_fill - peak if outside else EXP_UNDERFLOW, LANES))
    weight_total = total(totals + outer_weight * np.float32(outside / LANES))

    if gives_zeros(masking, weight_total):
        fill(out, start, ZERO, length)
        return
    factor = ONE / weight_total
    for column in range(0, first, LANES):
        simd.store(out, start + column, outer_weight * factor)
    for column in range(first, whole, LANES):
        simd.store(out, start + column, simd.load(work, column, LANES) * factor)
    if whole < stop:
        simd.store_first(out, start + whole, simd.load(work, whole, LANES) * factor, stop - whole)
    for column in range(stop, length, LANES):
        simd.store_first(out, start + column, outer_weight * factor, length - column)

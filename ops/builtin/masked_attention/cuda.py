"""The MaskedAttention kernel for CUDA: a running softmax over tiles of keys.

A tile is skipped only where that provably changes nothing. If the fill or the bias makes all of its
logits very low, it is put off. Afterwards such tiles are dropped if the highest logit that they
could hold has no weight for any query, and their values are finite.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_attention.cpu_packed import sequence_of, sequence_offsets
from opwright.ops.builtin.masked_attention.cpu_problem import Problem, View, lay_out, problem_of
from opwright.ops.builtin.masked_softmax.cpu_masking import masking_of
from opwright.ops.builtin.masked_softmax.cuda import accumulate, gives_zeros, logits_of, shift_for
from opwright.ops.cuda import Buffer, Context, reads_on_host
from opwright.ops.cuda.tiles import IN_PYTHON, program
from opwright.ops.kernel import Tensor

# A tile's side: `tl.dot` takes nothing narrower, and anything wider would fill shared memory.
_NARROWEST, _WIDEST = 16, 128
_VERY_LOW, _ROUNDING_MARGIN = tl.constexpr(-1000.0), tl.constexpr(1.01)
_ABSENT: Any = Buffer(0, (0,), np.dtype(bool))


class _Planes(NamedTuple):
    data: Any
    heads: int
    batch_stride: int
    head_stride: int
    row_stride: int
    repeats_columns: bool


class _Sizes(NamedTuple):
    heads: int
    queries: int
    keys: int
    key_size: int
    value_size: int


@triton.jit
def _pointers(planes, sizes, plane, row, column):
    batch, head = plane // sizes.heads, plane % sizes.heads * planes.heads // sizes.heads
    if planes.repeats_columns:
        column = column * 0
    start = planes.data + batch * planes.batch_stride + head * planes.head_stride
    return start + row * planes.row_stride + column


@triton.jit
def _load(planes, sizes, plane, row, rows, column, columns):
    pointers = _pointers(planes, sizes, plane, row[:, None], column[None, :])
    return tl.load(pointers, (row < rows)[:, None] & (column < columns)[None, :], 0)


@triton.jit
def _scores(query, key, sizes, plane, row, column, DEPTH: tl.constexpr):
    scores = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    for first in range(0, sizes.key_size, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        queries = _load(query, sizes, plane, row, sizes.queries, feature, sizes.key_size)
        keys = _load(key, sizes, plane, column, sizes.keys, feature, sizes.key_size)
        scores = tl.dot(queries, tl.trans(keys), scores, input_precision="ieee")
    return scores


@triton.jit
def _score_bound(query, key, sizes, plane, row, column, DEPTH: tl.constexpr):
    """For each query, without a product. It is NaN or infinite if an operand is."""
    bound = tl.zeros((row.shape[0], 1), tl.float32)
    for first in range(0, sizes.key_size, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        queries = _load(query, sizes, plane, row, sizes.queries, feature, sizes.key_size)
        keys = _load(key, sizes, plane, column, sizes.keys, feature, sizes.key_size)
        largest = tl.max(tl.where(keys == keys, tl.abs(keys).to(tl.float32), float("inf")))
        bound += tl.sum(tl.abs(queries).to(tl.float32), 1, keep_dims=True) * largest
    return bound * _ROUNDING_MARGIN


@triton.jit
def _sweep(
    inputs,
    masking,
    sizes,
    plane,
    row,
    feature,
    state,
    takes_low_tiles: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Take in the very low tiles, or the others. Also gives the top logit of those left."""
    query, key, value, mask, bias = inputs
    result, peak, total = state
    highest_left = tl.full(peak.shape, -float("inf"), tl.float32)
    for first in range(0, sizes.keys, KEYS):
        column = first + tl.arange(0, KEYS)
        is_inside = (row < sizes.queries)[:, None] & (column < sizes.keys)[None, :]
        is_masked, offsets = None, None
        if bias is not None:
            offsets = _load(bias, sizes, plane, row, sizes.queries, column, sizes.keys)
        if mask is not None:
            flags = _load(mask, sizes, plane, row, sizes.queries, column, sizes.keys)
            is_masked = (flags != 0) != masking.invert
        no_scores, is_taken = tl.zeros(is_inside.shape, tl.float32), tl.full((), True, tl.int1)
        if mask is not None or bias is not None:
            is_low = logits_of(masking, no_scores, is_masked, offsets) < _VERY_LOW
            is_taken = (tl.max((is_inside & ~is_low).to(tl.int32)) == 0) == takes_low_tiles
        values = _load(value, sizes, plane, column, sizes.keys, feature, sizes.value_size)
        if is_taken:
            scores = _scores(query, key, sizes, plane, row, column, DEPTH)
            logits = logits_of(masking, scores, is_masked, offsets)
            logits = tl.where(is_inside, logits, -float("inf"))
            weights, factor, peak, total = accumulate(logits, peak, total)
            if masking.zeroes_nan_rows:  # only the values may then bring NaN into the result
                weights = tl.where(weights == weights, weights, 0.0)
                factor = tl.where(factor == factor, factor, 0.0)
            result = tl.dot(weights.to(values.dtype), values, result * factor, "ieee")
        elif not takes_low_tiles:
            extreme = no_scores
            if bias is not None or not masking.replaces_score:  # or else the fill hides each score
                bound = _score_bound(query, key, sizes, plane, row, column, DEPTH)
                extreme += tl.where(masking.scale < 0, -bound, bound)
            known = logits_of(masking, extreme, is_masked, offsets)
            are_finite = tl.min((tl.abs(values) < float("inf")).to(tl.int32)) == 1
            known = tl.where((known == known) & are_finite, known, float("inf"))
            known = tl.where(is_inside, known, -float("inf"))
            highest_left = tl.maximum(highest_left, tl.max(known, 1, keep_dims=True))
    return (result, peak, total), highest_left


@triton.jit
def _attend(
    out,
    inputs,
    masking,
    sizes,
    puts_tiles_off,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    FEATURES: tl.constexpr,
):
    across, down = tl.cdiv(sizes.value_size, FEATURES), tl.cdiv(sizes.queries, QUERIES)
    feature = program() % across * FEATURES + tl.arange(0, FEATURES)
    row = program() // across % down * QUERIES + tl.arange(0, QUERIES)
    plane = program() // across // down
    nothing = tl.zeros((QUERIES, 1), tl.float32)
    state = tl.zeros((QUERIES, FEATURES), tl.float32), nothing - float("inf"), nothing
    state, highest = _sweep(inputs, masking, sizes, plane, row, feature, state, False, KEYS, DEPTH)
    if puts_tiles_off:
        has_weight = ~(tl.exp(highest - shift_for(state[1])) == 0)
        # Until a query has seen a key, any finite logit could become its peak.
        is_first = (state[1] == -float("inf")) & (highest > -float("inf"))
        if tl.max((has_weight | is_first).to(tl.int32)) == 1:
            state, highest = _sweep(
                inputs, masking, sizes, plane, row, feature, state, True, KEYS, DEPTH
            )
    result, _, total = state
    # Weights of zero still pick up a NaN or an infinity from the values.
    result *= tl.where(gives_zeros(masking, total) | (sizes.keys == 0), 0.0, 1 / total)
    is_inside = (row < sizes.queries)[:, None] & (feature < sizes.value_size)[None, :]
    tl.store(_pointers(out, sizes, plane, row[:, None], feature[None, :]), result, is_inside)


def _tensor(buffer: Any) -> Tensor:
    return Tensor(buffer or _ABSENT, np.array(buffer.shape if buffer else (), np.int64))


def _planes(view: View) -> _Planes:
    strides = view.batch_stride, view.head_stride, view.row_stride
    return _Planes(view.data, view.heads, *strides, view.columns == 1)


def _side(size: int, widest: int) -> int:
    return int(min(max(triton.next_power_of_2(size), _NARROWEST), widest))


def _launch(ctx: Context, problem: Problem) -> None:
    query, key, value, mask, bias, out, masking = problem
    # float32 is multiplied exactly, without tensor cores, and takes many more registers.
    longest = 32 if query.data.dtype.itemsize == 4 else 64
    tile: dict[str, Any] = {
        "QUERIES": _side(out.rows, longest),
        "KEYS": longest,
        "DEPTH": _side(key.columns, 2 * longest),
        "FEATURES": _side(value.columns, _WIDEST),
    }
    tiles = triton.cdiv(out.rows, tile["QUERIES"]) * triton.cdiv(value.columns, tile["FEATURES"])
    ctx.launch(
        _attend,
        out.batches * out.heads * tiles,
        _planes(out),
        (
            *map(_planes, (query, key, value)),
            *(_planes(each) if each.data.size else None for each in (mask, bias)),
        ),
        masking,
        _Sizes(out.heads, out.rows, value.rows, key.columns, value.columns),
        bool(mask.data.size or bias.data.size),
        **tile,
    )


@reads_on_host("spans")
def masked_attention(
    ctx: Context,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    scale: Any,
    fill: Any,
    mask: Buffer | None,
    bias: Buffer | None,
    spans: Array | None,
    first_query: int,
    heads: int,
    kv_heads: int,
    merge_heads: int,
    invert: int,
    fills: int,
    zeroes: int,
) -> None:
    operands = _tensor(query), _tensor(key), _tensor(value)
    layout = lay_out(
        IN_PYTHON,
        operands,
        _tensor(mask),
        _tensor(bias),
        spans is not None,
        heads,
        kv_heads,
        merge_heads,
    )
    out = ctx.output(0, layout.shape.tolist())
    if out.size == 0:
        return
    whole = problem_of(layout, out, masking_of(scale, fill, invert, fills, zeroes))
    if spans is None:
        _launch(ctx, whole)
        return
    bounds = Tensor(spans.ravel(), np.array(spans.shape, np.int64))
    offsets = sequence_offsets(IN_PYTHON, whole, bounds, bool(first_query))
    for batch in range(offsets.size):
        _launch(ctx, sequence_of(whole, bounds.data, offsets, batch, bool(first_query)))

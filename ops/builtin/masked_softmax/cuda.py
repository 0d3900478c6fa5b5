"""The MaskedSoftmax kernel for CUDA. A row that fits in registers is read once, others twice.

A row of odd length starts and ends inside a vector. It is seen through a window that starts at a
vector, so that only the few elements at its ends are moved one by one.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from opwright.models.dtypes import DType
from opwright.ops.builtin.masked_softmax.cpu import result_shape
from opwright.ops.builtin.masked_softmax.cpu_masking import masking_of
from opwright.ops.builtin.masked_softmax.cuda_masking import (
    accumulate,
    gives_zeros,
    logits_of,
    weights_of,
)
from opwright.ops.cuda import Form, compiled, launcher, output
from opwright.ops.cuda.indexing import (
    VECTOR_BYTES,
    Strided,
    blocks_of,
    expanded,
    is_aligned,
    offset_of,
    program,
    rounded_down,
)
from opwright.ops.kernel import Context, Tensor, jit, require
from opwright.ops.kernel.tensors import if_any_given, or_empty

# A longer row than the last of these is walked in steps of it.
_WIDTHS = (128, 256, 512, 2048)
# With 32 elements for each thread, a row of up to this many is summed inside one warp.
_ELEMENTS_IN_A_WARP = 1024


@triton.jit
def _window(source, row_start, skipped, STEP: tl.constexpr, MAY_REPEAT: tl.constexpr):
    """Where each row's window starts, and the step from one column to the next."""
    start = rounded_down(offset_of(source, row_start) - skipped, STEP)
    return source.data + start, source.run.stride if MAY_REPEAT else 1


@triton.jit
def _parts(span, column, LANES: tl.constexpr):
    """Whether each column of a window is in the row, and whether all of its vector is."""
    first, stop = span
    is_whole = column < rounded_down(stop, LANES)
    is_whole &= column >= rounded_down(first + LANES - 1, LANES)
    return (column >= first) & (column < stop), is_whole


@triton.jit
def _logits(windows, masking, span, column, LANES: tl.constexpr, HAS_ENDS: tl.constexpr):
    x, mask, bias = windows
    is_inside, is_whole = _parts(span, column, LANES)
    scores = tl.load(x[0] + column * x[1], is_whole)
    if HAS_ENDS:
        scores = tl.load(x[0] + column, is_inside & ~is_whole, scores)
    else:
        is_inside = is_whole
    is_masked, offsets = False, 0.0
    if mask is not None:
        is_masked = (tl.load(mask[0] + column * mask[1], is_inside) != 0) != masking.invert
    if bias is not None:
        offsets = tl.load(bias[0] + column * bias[1], is_inside)
    scores = scores.to(tl.float32)
    logits = logits_of(masking, scores, is_masked, offsets, mask is not None, bias is not None)
    return tl.where(is_inside, logits, -float("inf"))


@triton.jit
def _store(out, masking, span, column, weights, total, LANES: tl.constexpr, HAS_ENDS: tl.constexpr):
    is_inside, is_whole = _parts(span, column, LANES)
    result = tl.where(gives_zeros(masking, total), 0.0, weights * (1 / total))
    tl.store(out + column, result, is_whole)
    if HAS_ENDS:
        tl.store(out + column, result, is_inside & ~is_whole)


@triton.jit
def _softmax(
    out,
    x,
    mask,
    bias,
    masking,
    row_count,
    length,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    HAS_ENDS: tl.constexpr,
    FITS: tl.constexpr,
):
    row = program() * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    row_start, own_length = row * length, tl.where(row < row_count, length, 0).to(tl.int32)
    start = rounded_down(row_start, LANES)
    skipped = (row_start - start).to(tl.int32) if HAS_ENDS else 0
    span, out = (skipped, skipped + own_length), out + start
    # With ends, the vectors of a broadcast input do not line up with those of x.
    STEP: tl.constexpr = 1 if HAS_ENDS else LANES
    windows = (
        _window(x, row_start, 0, 1, True) if LANES == 1 else (x.data + start, 1),
        None if mask is None else _window(mask, row_start, skipped, STEP, LANES == 1),
        None if bias is None else _window(bias, row_start, skipped, STEP, LANES == 1),
    )
    lanes = tl.arange(0, WIDTH)[None, :]
    peak, total = tl.full((HEIGHT, 1), -float("inf"), tl.float32), tl.zeros((HEIGHT, 1), tl.float32)
    if FITS:
        logits = _logits(windows, masking, span, lanes, LANES, HAS_ENDS)
        weights, _, peak, total = accumulate(logits, peak, total)
        _store(out, masking, span, lanes, weights, total, LANES, HAS_ENDS)
    else:
        stop = length.to(tl.int32) + (LANES - 1) * HAS_ENDS
        for first in range(0, stop, WIDTH):
            logits = _logits(windows, masking, span, first + lanes, LANES, HAS_ENDS)
            _, _, peak, total = accumulate(logits, peak, total)
        for first in range(0, stop, WIDTH):
            logits = _logits(windows, masking, span, first + lanes, LANES, HAS_ENDS)
            weights = weights_of(logits, peak)
            _store(out, masking, span, first + lanes, weights, total, LANES, HAS_ENDS)


@jit
def _height(width: int) -> int:
    return max(_ELEMENTS_IN_A_WARP // width, 1)


def _form(width: int, lanes: int, has_ends: bool, fits: bool) -> Form:
    tile = {"HEIGHT": _height(width), "WIDTH": width, "LANES": lanes}
    aligned = ("out", "x", "mask", "bias") * (lanes > 1)
    warps = _height(width) * width // _ELEMENTS_IN_A_WARP if fits else 4
    return Form(tile | {"HAS_ENDS": has_ends, "FITS": fits}, aligned, warps)


def _forms(dtype: DType) -> list[Form]:
    """Two for each width, then two for longer rows."""
    sizes = [*((width, True) for width in _WIDTHS), (_WIDTHS[-1], False)]
    lanes = VECTOR_BYTES // dtype.itemsize
    return [_form(width, lanes, ends, fits) for width, fits in sizes for ends in (False, True)]


_softmax_by_vectors = launcher(_softmax, _forms)
_softmax_by_elements = launcher(_softmax, _form(_WIDTHS[2], 1, has_ends=False, fits=False))


@jit
def _has_whole_rows(source: Strided | None) -> bool:
    if source is None:
        return True
    return is_aligned(source.data) and source.run.stride == 1


@compiled
def masked_softmax(
    ctx: Context,
    x: Tensor,
    scale: Any,
    fill: Any,
    mask: Tensor | None,
    bias: Tensor | None,
    invert: int,
    fills: int,
    zeroes: int,
) -> None:
    shape = result_shape(ctx, x, or_empty(ctx, mask, np.bool_), or_empty(ctx, bias, np.float32))
    out, length = output(ctx, 0, shape, x.data.dtype), shape[-1]
    if out.size == 0:
        return
    require(length < 2**30, "on a GPU, a row cannot have {} elements", length)
    scores, rows = expanded(ctx, x, shape), out.size // length
    flags = if_any_given((mask,), expanded, (ctx, mask, shape))
    offsets = if_any_given((bias,), expanded, (ctx, bias, shape))
    masking = masking_of(scale, fill, invert, fills, zeroes)
    arguments = (out, scores, flags, offsets, masking, rows, length)
    is_plain = x.data.size == out.size and is_aligned(out) and _has_whole_rows(scores)
    if not (is_plain and _has_whole_rows(flags) and _has_whole_rows(offsets)):
        _softmax_by_elements(ctx, blocks_of(rows, _height(_WIDTHS[2])), arguments)
        return
    has_ends = length * out.itemsize % VECTOR_BYTES != 0
    size, window = 0, length + has_ends * (VECTOR_BYTES // out.itemsize - 1)
    while size < len(_WIDTHS) and window > _WIDTHS[size]:
        size += 1
    height = _height(_WIDTHS[min(size, len(_WIDTHS) - 1)])
    _softmax_by_vectors(ctx, blocks_of(rows, height), arguments, 2 * size + has_ends)

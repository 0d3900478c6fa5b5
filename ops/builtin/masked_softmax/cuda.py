"""The MaskedSoftmax kernel for CUDA. A row that fits in registers is read once, others twice."""

from typing import Any

import triton
import triton.language as tl

from opwright.ops.builtin.masked_softmax.cpu_masking import masking_of
from opwright.ops.cuda import Buffer, Context
from opwright.ops.cuda.tiles import expanded, load_expanded, program, tile_shape
from opwright.ops.shapes import broadcast, require

_LONGEST_IN_REGISTERS = 8192
_ELEMENTS_PER_WARP = 512


@triton.jit
def logits_of(masking, scores, is_masked, bias):
    """`is_masked` and `bias` are None where the node lacks that input."""
    logits = scores * masking.scale
    offsets = tl.zeros_like(logits)
    if bias is not None:
        offsets = bias
    if is_masked is not None:
        if masking.replaces_score:
            logits = tl.where(is_masked, masking.score_fill, logits)
        if masking.replaces_bias:
            offsets = tl.where(is_masked, masking.bias_fill, offsets)
    return logits + offsets


@triton.jit
def shift_for(peak):
    """What to subtract from logits, so that a row that is all -inf has weights of 0."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def accumulate(logits, peak, total):
    """One step of a running softmax: the weights, the factor for earlier ones, and the state."""
    higher = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
    weights, factor = tl.exp(logits - shift_for(higher)), tl.exp(peak - shift_for(higher))
    return weights, factor, higher, total * factor + tl.sum(weights, 1, keep_dims=True)


@triton.jit
def gives_zeros(masking, total):
    return ((total == 0) & masking.zeroes_masked_rows) | (
        (total != total) & masking.zeroes_nan_rows
    )


@triton.jit
def _load_logits(x, mask, bias, masking, start, column, is_inside):
    is_masked, offsets = None, None
    if mask is not None:
        is_masked = (load_expanded(mask, start, column, is_inside) != 0) != masking.invert
    if bias is not None:
        offsets = load_expanded(bias, start, column, is_inside)
    scores = load_expanded(x, start, column, is_inside).to(tl.float32)
    return tl.where(is_inside, logits_of(masking, scores, is_masked, offsets), -float("inf"))


@triton.jit
def _store(pointers, masking, weights, total, is_inside):
    tl.store(pointers, tl.where(gives_zeros(masking, total), 0.0, weights * (1 / total)), is_inside)


@triton.jit
def _softmax(
    out, x, mask, bias, masking, rows, length, fits, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
):
    row = program() * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    start, lanes = row * length, tl.arange(0, WIDTH)[None, :].to(tl.int64)
    peak, total = tl.full((HEIGHT, 1), -float("inf"), tl.float32), tl.zeros((HEIGHT, 1), tl.float32)
    if fits:
        is_inside = (row < rows) & (lanes < length)
        logits = _load_logits(x, mask, bias, masking, start, lanes, is_inside)
        weights, _, peak, total = accumulate(logits, peak, total)
        _store(out + start + lanes, masking, weights, total, is_inside)
    else:
        for first in range(0, length, WIDTH):
            is_inside = (row < rows) & (first + lanes < length)
            logits = _load_logits(x, mask, bias, masking, start, first + lanes, is_inside)
            _, _, peak, total = accumulate(logits, peak, total)
        for first in range(0, length, WIDTH):
            is_inside = (row < rows) & (first + lanes < length)
            logits = _load_logits(x, mask, bias, masking, start, first + lanes, is_inside)
            weights = tl.exp(logits - shift_for(peak))
            _store(out + start + first + lanes, masking, weights, total, is_inside)


def masked_softmax(
    ctx: Context,
    x: Buffer,
    scale: Any,
    fill: Any,
    mask: Buffer | None,
    bias: Buffer | None,
    invert: int,
    fills: int,
    zeroes: int,
) -> None:
    masking = masking_of(scale, fill, invert, fills, zeroes)
    shape = broadcast(*(each.shape for each in (x, mask, bias) if each))
    require(len(shape) > 0, "a softmax needs at least one axis")
    out = ctx.output(0, shape)
    if out.size == 0:
        return
    inputs = [each and expanded(each, shape) for each in (x, mask, bias)]
    length = out.shape[-1]
    rows, tile = out.size // length, tile_shape(length, _LONGEST_IN_REGISTERS)
    arguments = (out, *inputs, masking, rows, length, length <= tile["WIDTH"])
    warps = tile["HEIGHT"] * tile["WIDTH"] // _ELEMENTS_PER_WARP
    ctx.launch(_softmax, triton.cdiv(rows, tile["HEIGHT"]), *arguments, warps=warps, **tile)

"""The MaskedFill kernel for CUDA. x and the result are flat, so their vectors are always whole."""

from typing import Any

import triton
import triton.language as tl

from opwright.ops.cuda import Form, compiled, launcher, output
from opwright.ops.cuda.indexing import (
    VECTOR_BYTES,
    blocks_of,
    expanded,
    has_vectors,
    is_aligned,
    load_vectors,
    offset_of,
    program,
    rounded_down,
)
from opwright.ops.kernel import Context, Tensor
from opwright.ops.kernel.broadcast import broadcast_shape

_FLAGS = tl.constexpr(VECTOR_BYTES)
_VECTOR_BLOCK, _ELEMENT_BLOCK = 2048, 256


@triton.jit
def _blend_elements(out, x, mask, value, invert, count, index):
    is_inside = index < count
    is_masked = (tl.load(mask.data + offset_of(mask, index), is_inside) != 0) != invert
    kept = tl.load(x.data + offset_of(x, index), is_inside)
    tl.store(out + index, tl.where(is_masked, value, kept), is_inside)


@triton.jit
def _blend(out, x, mask, value, invert, count, BLOCK: tl.constexpr, BY_VECTORS: tl.constexpr):
    first = program() * BLOCK
    index = first + tl.arange(0, BLOCK)
    if BY_VECTORS:
        whole = rounded_down(count, _FLAGS)
        kept = tl.load(x.data + index, index < whole)
        starts = first + _FLAGS * tl.arange(0, BLOCK // _FLAGS)
        words = load_vectors(mask, starts, starts < whole, MAY_REPEAT=True)
        flags = (words[:, :, None] >> (8 * tl.arange(0, 8)).to(tl.uint64)).to(tl.uint8)
        is_masked = (tl.reshape(flags, (BLOCK,)) != 0) != invert
        tl.store(out + index, tl.where(is_masked, value, kept), index < whole)
        if first + BLOCK > whole:
            _blend_elements(out, x, mask, value, invert, count, whole + tl.arange(0, _FLAGS))
    else:
        _blend_elements(out, x, mask, value, invert, count, index)


_blend_by_vectors = launcher(
    _blend, Form({"BLOCK": _VECTOR_BLOCK, "BY_VECTORS": True}, aligned=("out", "x", "mask"))
)
_blend_by_elements = launcher(_blend, Form({"BLOCK": _ELEMENT_BLOCK, "BY_VECTORS": False}))


@compiled
def masked_fill(ctx: Context, x: Tensor, mask: Tensor, value: Any, invert: int) -> None:
    shape = broadcast_shape(ctx, x.shape, mask.shape)
    out = output(ctx, 0, shape, x.data.dtype)
    if out.size == 0:
        return
    flags = expanded(ctx, mask, shape)
    arguments = (out, expanded(ctx, x, shape), flags, value, invert != 0, out.size)
    if x.data.size == out.size and is_aligned(x.data) and is_aligned(out) and has_vectors(flags):
        _blend_by_vectors(ctx, blocks_of(out.size, _VECTOR_BLOCK), arguments)
    else:
        _blend_by_elements(ctx, blocks_of(out.size, _ELEMENT_BLOCK), arguments)

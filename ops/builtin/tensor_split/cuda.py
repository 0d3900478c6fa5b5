"""The TensorSplit kernel for CUDA: one strided copy for each piece."""

import numpy as np
import triton
import triton.language as tl

from opwright.ops.builtin.tensor_split.cpu import checked_axis, piece_of
from opwright.ops.cuda import Form, compiled, launcher, output, reads_on_host
from opwright.ops.cuda.indexing import (
    VECTOR_BYTES,
    blocks_of,
    has_vectors,
    is_aligned,
    load_vectors,
    offset_of,
    program,
    rounded_down,
    strided,
)
from opwright.ops.kernel import Context, Tensor, scratch
from opwright.ops.kernel.tensors import product

_VECTORS, _ELEMENTS = 256, 1024


@triton.jit
def _copy_at(out, piece, count, index):
    tl.store(
        out + index, tl.load(piece.data + offset_of(piece, index), index < count), index < count
    )


@triton.jit
def _copy_elements(out, piece, count, BLOCK: tl.constexpr):
    _copy_at(out, piece, count, program() * BLOCK + tl.arange(0, BLOCK))


@triton.jit
def _copy_vectors(out, piece, count, BLOCK: tl.constexpr):
    LANES: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    vector, whole = program() * BLOCK + tl.arange(0, BLOCK), rounded_down(count, LANES)
    is_inside = vector * LANES < whole
    words = load_vectors(piece, vector * LANES, is_inside, MAY_REPEAT=False)
    pointers = out.to(tl.pointer_type(tl.uint64)) + 2 * vector[:, None] + tl.arange(0, 2)[None, :]
    tl.store(pointers, words, is_inside[:, None])
    if (program() + 1) * BLOCK * LANES > whole:
        _copy_at(out, piece, count, whole + tl.arange(0, LANES))


_copy_by_vectors = launcher(_copy_vectors, Form({"BLOCK": _VECTORS}, aligned=("out", "piece")))
_copy_by_elements = launcher(_copy_elements, Form({"BLOCK": _ELEMENTS}))


@compiled
@reads_on_host("cuts")
def tensor_split(ctx: Context, x: Tensor, cuts: Tensor, axis: int, num_outputs: int) -> None:
    axis = checked_axis(x, cuts, axis, num_outputs)
    length, inner = x.shape[axis], product(x.shape, axis + 1, x.shape.size)
    sizes, strides = scratch(ctx, 2, np.int64), scratch(ctx, 2, np.int64)
    sizes[1], strides[0], strides[1] = product(x.shape, 0, axis), 1, length * inner
    for index in range(num_outputs):
        start, size = piece_of(cuts, length, index, num_outputs)
        x.shape[axis], sizes[0] = size, size * inner  # the kernel's own copy of the shape
        out = output(ctx, index, x.shape, x.data.dtype)
        if out.size == 0:
            continue
        piece = strided(x.data, start * inner, sizes, strides)
        if is_aligned(out) and has_vectors(piece):
            programs = blocks_of(out.nbytes, _VECTORS * VECTOR_BYTES)
            _copy_by_vectors(ctx, programs, (out, piece, out.size))
        else:
            _copy_by_elements(ctx, blocks_of(out.size, _ELEMENTS), (out, piece, out.size))

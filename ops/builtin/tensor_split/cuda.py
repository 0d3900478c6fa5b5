"""The TensorSplit kernel for CUDA.

Pieces share cache lines where they meet. So one launch copies several, and its programs take them
in turn as they move through x.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from opwright.models.dtypes import Array
from opwright.ops.builtin.tensor_split.cpu import checked_axis, piece_of
from opwright.ops.cuda import Form, compiled, launcher, output, reads_on_host
from opwright.ops.cuda.indexing import (
    VECTOR_BYTES,
    Strided,
    blocks_of,
    has_vectors,
    is_aligned,
    load_vectors,
    offset_of,
    program,
    rounded_down,
    rows_of,
)
from opwright.ops.kernel import Context, Tensor, jit
from opwright.ops.kernel.tensors import product

_VECTORS, _ELEMENTS, _PIECES_IN_A_LAUNCH = 256, 1024, 4


class Piece(NamedTuple):
    out: Array
    source: Strided
    element_count: int
    share: int
    """How many vectors each of its programs copies."""


@triton.jit
def _copy_at(piece, index):
    is_inside = index < piece.element_count
    elements = tl.load(piece.source.data + offset_of(piece.source, index), is_inside)
    tl.store(piece.out + index, elements, is_inside)


@triton.jit
def _copy_elements(piece, BLOCK: tl.constexpr):
    _copy_at(piece, program() * BLOCK + tl.arange(0, BLOCK))


@triton.jit
def _copy_share(piece, step, BLOCK: tl.constexpr):
    LANES: tl.constexpr = 128 // piece.out.dtype.element_ty.primitive_bitwidth
    first, lanes = step * piece.share, tl.arange(0, BLOCK)
    is_inside = lanes < tl.minimum(piece.share, piece.element_count // LANES - first)
    words = load_vectors(piece.source, (first + lanes) * LANES, is_inside, MAY_REPEAT=False)
    start = piece.out.to(tl.pointer_type(tl.uint64)) + 2 * first
    tl.store(start + 2 * lanes[:, None] + tl.arange(0, 2)[None, :], words, is_inside[:, None])
    if step == 0:
        _copy_at(piece, rounded_down(piece.element_count, LANES) + tl.arange(0, LANES))


@triton.jit
def _copy_vectors(pieces, piece_count, BLOCK: tl.constexpr):
    step, own = tl.program_id(0) // piece_count, tl.program_id(0) % piece_count
    for index in tl.static_range(len(pieces)):
        if own == index:
            _copy_share(pieces[index], step.to(tl.int64), BLOCK)


_copy_by_vectors = launcher(_copy_vectors, Form({"BLOCK": _VECTORS}, aligned=("pieces",)))
_copy_by_elements = launcher(_copy_elements, Form({"BLOCK": _ELEMENTS}))


@jit
def _in_steps(piece: Piece, steps: int) -> Piece:
    share = blocks_of(piece.out.nbytes // VECTOR_BYTES, steps)
    # Whole cache lines, so that no two programs write to one.
    return Piece(piece.out, piece.source, piece.element_count, 8 * blocks_of(share, 8))


@jit
def _copy_together(ctx: Context, pieces: tuple[Piece, Piece, Piece, Piece], count: int) -> None:
    """Only the first `count` are copied."""
    largest = 0
    for index in range(count):
        largest = max(largest, pieces[index].out.nbytes)
    steps = blocks_of(largest, _VECTORS * VECTOR_BYTES)
    first, second, third, fourth = pieces
    shared_out = (
        _in_steps(first, steps),
        _in_steps(second, steps),
        _in_steps(third, steps),
        _in_steps(fourth, steps),
    )
    _copy_by_vectors(ctx, steps * count, (shared_out, np.int32(count)))


@compiled
@reads_on_host("cuts")
def tensor_split(ctx: Context, x: Tensor, cuts: Tensor, axis: int, num_outputs: int) -> None:
    axis = checked_axis(x, cuts, axis, num_outputs)
    length, inner = x.shape[axis], product(x.shape, axis + 1, x.shape.size)
    blank = Piece(x.data, rows_of(x.data, 0, 1, 0), 0, 0)
    waiting, count = (blank, blank, blank, blank), 0
    for index in range(num_outputs):
        start, size = piece_of(cuts, length, index, num_outputs)
        x.shape[axis] = size  # the kernel's own copy of the shape
        out = output(ctx, index, x.shape, x.data.dtype)
        if out.size == 0:
            continue
        source = rows_of(x.data, start * inner, size * inner, length * inner)
        piece = Piece(out, source, out.size, 0)
        if not (is_aligned(out) and has_vectors(source)):
            _copy_by_elements(ctx, blocks_of(out.size, _ELEMENTS), (piece,))
            continue
        waiting, count = (piece, waiting[0], waiting[1], waiting[2]), count + 1
        if count == _PIECES_IN_A_LAUNCH:
            _copy_together(ctx, waiting, count)
            count = 0
    if count:
        _copy_together(ctx, waiting, count)

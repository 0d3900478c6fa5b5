"""The TensorSplit kernel for CUDA: one strided copy for each piece."""

import math

import triton
import triton.language as tl

from opwright.models.dtypes import Array
from opwright.ops.builtin.tensor_split.definition import check_cuts, piece_ranges
from opwright.ops.cuda import Buffer, Context, reads_on_host
from opwright.ops.cuda.tiles import own_tile, tile_count, tile_shape
from opwright.ops.shapes import positive_axis


@triton.jit
def _copy_piece(out, x, start, stride, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    row, column, is_inside = own_tile(rows, columns, HEIGHT, WIDTH)
    piece = tl.load(x + start + row * stride + column, is_inside)
    tl.store(out + row * columns + column, piece, is_inside)


@reads_on_host("cuts")
def tensor_split(ctx: Context, x: Buffer, cuts: Array, axis: int, num_outputs: int) -> None:
    check_cuts(cuts.ndim, cuts.size, cuts.flat[0] if cuts.size else 0, num_outputs)
    axis = positive_axis(axis, len(x.shape))
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    rows, inner = math.prod(before), math.prod(after)
    for index, piece in enumerate(piece_ranges(length, cuts)):
        out, columns = ctx.output(index, (*before, len(piece), *after)), len(piece) * inner
        tile = tile_shape(columns)
        arguments = (out.bits(), x.bits(), piece.start * inner, length * inner, rows, columns)
        ctx.launch(_copy_piece, tile_count(rows, columns, tile), *arguments, **tile)

"""The MaskedFill kernel for CUDA. A row is the longest run in which neither input changes step."""

from typing import Any

import triton
import triton.language as tl

from opwright.ops.cuda import Buffer, Context
from opwright.ops.cuda.tiles import expanded, load_expanded, own_tile, tile_count, tile_shape
from opwright.ops.shapes import broadcast


@triton.jit
def _blend(out, x, mask, value, invert, rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    row, column, is_inside = own_tile(rows, columns, HEIGHT, WIDTH)
    is_masked = (load_expanded(mask, row * columns, column, is_inside) != 0) != invert
    kept = load_expanded(x, row * columns, column, is_inside)
    tl.store(out + row * columns + column, tl.where(is_masked, value, kept), is_inside)


def masked_fill(ctx: Context, x: Buffer, mask: Buffer, value: Any, invert: int) -> None:
    out = ctx.output(0, broadcast(x.shape, mask.shape)).bits()
    if out.size == 0:
        return
    inputs = expanded(x.bits(), out.shape), expanded(mask, out.shape)
    columns = min(each.sizes[0] for each in inputs)
    rows, tile = out.size // columns, tile_shape(columns)
    arguments = (out, *inputs, value.view(out.dtype), invert != 0, rows, columns)
    ctx.launch(_blend, tile_count(rows, columns, tile), *arguments, **tile)

"""Covering rows and columns with tiles, and reading broadcast tensors by the tile."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from opwright.ops.cuda.context import Buffer
from opwright.ops.kernel.broadcast import plan_expansion

# The CPU kernels' planning functions take this as their context when Python calls them.
IN_PYTHON: Any = None
_TILE_ELEMENTS = 2048


class Expanded(NamedTuple):
    """A tensor read as if it had a larger shape. See `Expansion`."""

    data: Buffer
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    repeats_columns: bool


def expanded(buffer: Buffer, shape: Sequence[Any]) -> Expanded:
    plan = plan_expansion(IN_PYTHON, np.array(buffer.shape, np.int64), np.array(shape, np.int64))
    sizes, strides = tuple(plan.sizes.tolist()), tuple(plan.strides.tolist())
    return Expanded(buffer, sizes, strides, strides[0] == 0)


def tile_shape(columns: int, widest: int = _TILE_ELEMENTS) -> dict[str, Any]:
    """The constants HEIGHT and WIDTH."""
    width = min(triton.next_power_of_2(max(columns, 1)), widest)
    return {"HEIGHT": max(_TILE_ELEMENTS // width, 1), "WIDTH": width}


def tile_count(rows: int, columns: int, tile: dict[str, Any]) -> int:
    return int(triton.cdiv(rows, tile["HEIGHT"]) * triton.cdiv(columns, tile["WIDTH"]))


@triton.jit
def program():
    """In 64 bits, as is every offset that derives from it."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def own_tile(rows, columns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """This program's rows and columns, and which of its elements exist."""
    across = tl.cdiv(columns, WIDTH)
    row = program() // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = program() % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    return row, column, (row < rows) & (column < columns)


@triton.jit
def load_expanded(source, row_start, column, is_inside):
    """`row_start` is a flat index of the larger shape. A row lies within its innermost run."""
    offset = row_start * 0
    for axis in tl.static_range(len(source.sizes)):
        offset += row_start % source.sizes[axis] * source.strides[axis]
        row_start = row_start // source.sizes[axis]
    if source.repeats_columns:
        column = column * 0
    return tl.load(source.data + offset + column, is_inside)

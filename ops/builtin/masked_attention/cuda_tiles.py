"""How the CUDA attention kernels find a program's rows, and read a tile of each input."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_attention.cpu_problem import View
from opwright.ops.cuda.indexing import VECTOR_BYTES, is_aligned, rounded_down
from opwright.ops.kernel import jit

# The fewest rows that `tl.dot` takes.
SHORT_TILE = 16
# The rows of one product on a Hopper card. Twice as many are slower there.
TALL_TILE = 64
_SHORT_TILE = tl.constexpr(SHORT_TILE)


class Planes(NamedTuple):
    data: Array
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: int
    heads_served: np.int32
    """How many of the result's heads use each of its own."""


class Sizes(NamedTuple):
    """In 32 bits, in which a GPU divides several times as fast."""

    heads: np.int32
    group: np.int32
    """How many heads that share their keys are stacked as the rows of one plane."""
    queries: np.int32
    keys: np.int32
    key_size: np.int32
    value_size: np.int32


@jit
def keys_in_tile(itemsize: int) -> int:
    return 128 // itemsize


@jit
def planes_of(view: View, heads: int) -> Planes:
    strides = view.batch_stride, view.head_stride, view.row_stride, int(view.columns > 1)
    return Planes(view.data, *strides, np.int32(heads // view.heads))


@jit
def has_vector_rows(view: View) -> bool:
    return is_aligned(view.data) and view.columns * view.data.itemsize % VECTOR_BYTES == 0


@triton.jit
def own_rows(sizes, plane, block, QUERIES: tl.constexpr):
    """The batch of a block of rows, and for each row its head, its query and whether it exists."""
    planes_in_batch, row = sizes.heads // sizes.group, block * QUERIES + tl.arange(0, QUERIES)
    head, query = plane % planes_in_batch * sizes.group + row * 0, row
    if QUERIES == _SHORT_TILE:  # only these stack heads
        head, query = head + row // sizes.queries, row % sizes.queries
    return plane // planes_in_batch, head, query, row < sizes.group * sizes.queries


@triton.jit
def head_start(planes, batch, head, LANES: tl.constexpr):
    offset = batch * planes.batch_stride + head // planes.heads_served * planes.head_stride
    return planes.data + rounded_down(offset, LANES)


@triton.jit
def row_starts(planes, rows, LANES: tl.constexpr):
    batch, head, query, _ = rows
    starts = head_start(planes, batch, head, LANES) + query * rounded_down(planes.row_stride, LANES)
    return starts[:, None]


@triton.jit
def load_rows(planes, rows, column, columns, LANES: tl.constexpr):
    """A tile of the queries, the mask or the bias. With one lane, its columns may be repeats."""
    is_inside = rows[3][:, None] & (column < rounded_down(columns, LANES))[None, :]
    if LANES == 1:
        column = column * planes.column_stride.to(tl.int32)
    return tl.load(row_starts(planes, rows, LANES) + column[None, :], is_inside, 0)

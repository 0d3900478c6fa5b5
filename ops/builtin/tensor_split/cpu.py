"""The TensorSplit kernel.

x is seen as rows that each hold the whole split axis. A task copies every piece of a few rows,
so that x is read once and in order, or a share of every piece of one long row.
"""

from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.tensor_split.definition import check_cuts
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, scratch, simd
from opwright.ops.kernel.memory import STREAMING_BYTES, copy, copy_streaming, task_bytes
from opwright.ops.kernel.native import address_of, array_at
from opwright.ops.kernel.tensors import product
from opwright.ops.shapes import positive_axis

jit(check_cuts)


class _Pieces(NamedTuple):
    addresses: Array
    starts: Array
    """Within a row of x."""
    widths: Array


@jit
def _edge(cuts: Tensor, length: int, index: int, count: int) -> int:
    """Where piece `index` starts."""
    if cuts.shape.size == 0:
        return index * (length // count) + min(index, length % count)
    if index == 0 or index == count:
        return 0 if index == 0 else length
    cut: int = cuts.data[index - 1]
    return max(cut + length, 0) if cut < 0 else min(cut, length)


@jit
def piece_of(cuts: Tensor, length: int, index: int, count: int) -> tuple[int, int]:
    """Its start and its size."""
    start = _edge(cuts, length, index, count)
    return start, max(_edge(cuts, length, index + 1, count) - start, 0)


@jit
def checked_axis(x: Tensor, cuts: Tensor, axis: int, num_outputs: int) -> int:
    check_cuts(cuts.shape.size, cuts.data.size, cuts.data[0] if cuts.data.size else 0, num_outputs)
    return positive_axis(axis, x.shape.size)


@jit
def _copy_strided(target: Array, source: Array, stride: int) -> None:
    for index in range(target.size):
        target[index] = source[np.uint64(index * stride)]  # unsigned, so it cannot wrap around


@jit
def _copy_column(target: Array, source: Array, stride: int) -> None:
    # With a constant stride, the loop becomes whole loads and shuffles.
    if stride == 2:
        _copy_strided(target, source, 2)
    elif stride == 3:
        _copy_strided(target, source, 3)
    elif stride == 4:
        _copy_strided(target, source, 4)
    else:
        _copy_strided(target, source, stride)


@jit
def _copy_pieces(
    ctx: Context, task: int, x: Array, rows: int, rows_per_task: int, shares: int, pieces: _Pieces
) -> None:
    first_row, share = task // shares * rows_per_task, task % shares
    last_row, row_width = min(first_row + rows_per_task, rows), x.size // rows
    streams = x.nbytes >= STREAMING_BYTES
    for piece in range(pieces.widths.size):
        width, start = pieces.widths[piece], pieces.starts[piece]
        out = array_at(pieces.addresses[piece], rows * width, x.dtype)
        begin = width * share // shares
        count = width * (share + 1) // shares - begin
        if width == 1:
            if count:
                _copy_column(out[first_row:last_row], x[first_row * row_width + start :], row_width)
        elif streams and count * x.itemsize >= 1024:
            for row in range(first_row, last_row):
                copy_streaming(out, row * width + begin, x, row * row_width + start + begin, count)
        elif count:
            for row in range(first_row, last_row):
                copy(out, row * width + begin, x, row * row_width + start + begin, count)
    if streams:
        simd.fence()


@jit
def tensor_split(ctx: Context, x: Tensor, cuts: Tensor, axis: int, num_outputs: int) -> None:
    axis = checked_axis(x, cuts, axis, num_outputs)
    length, inner = x.shape[axis], product(x.shape, axis + 1, x.shape.size)
    table = scratch(ctx, 3 * num_outputs, np.int64)
    pieces = _Pieces(table[:num_outputs], table[num_outputs:-num_outputs], table[-num_outputs:])
    for piece in range(num_outputs):
        start, size = piece_of(cuts, length, piece, num_outputs)
        x.shape[axis] = size  # the kernel's own copy
        pieces.addresses[piece] = address_of(output(ctx, piece, x.shape, x.data.dtype))
        pieces.starts[piece], pieces.widths[piece] = start * inner, size * inner
    if x.data.size == 0:
        return
    rows, row_bytes = product(x.shape, 0, axis), length * inner * x.data.itemsize
    rows_per_task = max(task_bytes(x.data.nbytes) // row_bytes, 1)
    shares = max(row_bytes // task_bytes(x.data.nbytes), 1)
    tasks = (rows + rows_per_task - 1) // rows_per_task * shares
    parallel_for(ctx, _copy_pieces, tasks, (x.data, rows, rows_per_task, shares, pieces))

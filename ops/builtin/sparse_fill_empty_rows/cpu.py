"""The SparseFillEmptyRows kernel."""

from typing import Any

import numpy as np

from opwright.ops.builtin.sparse_fill_empty_rows.cpu_entries import Entries, Job
from opwright.ops.builtin.sparse_fill_empty_rows.cpu_sorted import fill_if_sorted
from opwright.ops.builtin.sparse_fill_empty_rows.cpu_unsorted import fill_unsorted
from opwright.ops.builtin.sparse_fill_empty_rows.definition import check_ranks, check_sizes
from opwright.ops.kernel import Context, Tensor, jit, output

jit(check_ranks)
jit(check_sizes)


@jit
def checked_sizes(indices: Tensor, values: Tensor, dense_shape: Tensor) -> tuple[int, int]:
    """The number of entries, and the sparse tensor's rank."""
    check_ranks(indices.shape.size, values.shape.size, dense_shape.shape.size)
    count, rank = indices.shape[0], indices.shape[1]
    check_sizes(count, rank, values.data.size, dense_shape.data)
    return count, rank


@jit
def _fill(ctx: Context, job: Job) -> None:
    if not fill_if_sorted(ctx, job):
        fill_unsorted(ctx, job)


@jit
def sparse_fill_empty_rows(
    ctx: Context, indices: Tensor, values: Tensor, dense_shape: Tensor, default_value: Any
) -> None:
    count, rank = checked_sizes(indices, values, dense_shape)
    is_empty = output(ctx, 2, (dense_shape.data[0],), np.bool_)
    rest = default_value, is_empty, output(ctx, 3, (count,), np.int64)
    if rank == 2:
        _fill(ctx, Job(Entries(indices.data, values.data, None), *rest))
    else:
        _fill(ctx, Job(Entries(indices.data, values.data, rank), *rest))

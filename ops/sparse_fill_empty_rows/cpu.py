"""The SparseFillEmptyRows kernel.

Rows that are already in order need no table: one pass counts the distinct rows of each share of
the entries, which tells every share where its output starts. Other input takes a counting sort.
"""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, require, scratch, simd
from opwright.ops.kernel.memory import fill, prefetch_to_write, task_bytes
from opwright.ops.sparse_fill_empty_rows.definition import check_ranks, check_row, check_sizes

jit(check_ranks)
jit(check_row)
jit(check_sizes)

# Below this, threads that scatter into one output spend their time taking lines from each other.
_SHARED_SCATTER_BYTES = 2 << 20
# How many entries ahead to ask for the lines that a random access will need.
_LOOKAHEAD = 24
# Unsigned, so that Numba emits no test for an index that counts from the end.
_at = np.uint64


class _Entries(NamedTuple):
    indices: Array
    values: Array
    rank: int | None
    """None for 2, which thereby gets code of its own, with the rank as a constant."""


class _Job(NamedTuple):
    source: _Entries
    default: Any
    is_empty: Array
    destinations: Array


@jit
def _rank(given: int | None) -> int:
    return 2 if given is None else given


@jit
def _row(source: _Entries, entry: int) -> Any:
    return source.indices[_at(entry * _rank(source.rank))]


@jit
def _move(out: _Entries, place: int, source: _Entries, entry: int) -> None:
    out.values[_at(place)] = source.values[_at(entry)]
    rank = _rank(source.rank)
    if rank % 2:
        out.indices[_at(rank * place)] = _row(source, entry)
    for column in range(rank % 2, rank, 2):
        pair = simd.load(source.indices, rank * entry + column, 2)
        simd.store(out.indices, rank * place + column, pair)


@jit
def _add_default(out: _Entries, place: Any, row: int, default: Any) -> None:
    out.values[_at(place)] = default
    rank = _rank(out.rank)
    # Apart from the loop, which becomes a call that ranks 1 and 2 should not pay for.
    out.indices[_at(rank * place + rank - 1)] = 0
    out.indices[_at(rank * place)] = row
    for column in range(1, rank - 1):
        out.indices[_at(rank * place + column)] = 0


@jit
def _add_empty_rows(job: _Job, out: _Entries, place: int, start: int, stop: int) -> int:
    """Returns the place after them."""
    for row in range(start, stop):
        _add_default(out, place, row, job.default)
        job.is_empty[_at(row)] = True
        place += 1
    return place


@jit
def _share(total: int, task: int, tasks: int) -> tuple[int, int]:
    size = (total + tasks - 1) // tasks
    return min(task * size, total), min((task + 1) * size, total)


@jit
def _task_count(source: _Entries) -> int:
    size = source.indices.nbytes + source.values.nbytes
    return int(max(size // task_bytes(size), 1))


@jit
def _allocate(ctx: Context, job: _Job, filled_rows: int) -> _Entries:
    count, rank = job.destinations.size + job.is_empty.size - filled_rows, job.source.rank
    indices = output(ctx, 0, (count, _rank(rank)), np.int64)
    return _Entries(indices, output(ctx, 1, (count,), job.source.values.dtype), rank)


@jit
def _count_new_rows(
    ctx: Context, task: int, source: _Entries, counts: Array, is_unsorted: Array
) -> None:
    if is_unsorted[0]:
        return
    start, stop = _share(source.values.size, task, counts.size)
    previous = _row(source, start - 1) if start else -1
    count, signs = 0, 0
    for entry in range(start, stop):
        row = _row(source, entry)
        count += row != previous
        signs |= row | (row - previous)
        previous = row
    counts[task] = count
    if signs < 0:
        is_unsorted[0] = True


@jit
def _fill_sorted(ctx: Context, task: int, job: _Job, out: _Entries, rows_before: Array) -> None:
    source, _, is_empty, destinations = job
    start, stop = _share(destinations.size, task, rows_before.size)
    next_row = _row(source, start - 1) + 1 if start else 0
    end_row = is_empty.size if task == rows_before.size - 1 else _row(source, stop - 1) + 1
    fill(is_empty, next_row, False, end_row - next_row)
    place = start + next_row - rows_before[task]
    for entry in range(start, stop):
        row = _row(source, entry)
        if row > next_row:
            place = _add_empty_rows(job, out, place, next_row, row)
        _move(out, place, source, entry)
        destinations[_at(entry)] = place
        place, next_row = place + 1, row + 1
    _add_empty_rows(job, out, place, next_row, end_row)


@jit
def _fill_if_sorted(ctx: Context, job: _Job) -> bool:
    """Writes nothing, and returns False, unless the rows are in order and in range."""
    source, count = job.source, job.destinations.size
    if count and _row(source, count - 1) >= job.is_empty.size:
        return False
    tasks = _task_count(source)
    rows_before, is_unsorted = scratch(ctx, tasks, np.int64), scratch(ctx, 1, np.bool_)
    is_unsorted[0] = False
    parallel_for(ctx, _count_new_rows, tasks, (source, rows_before, is_unsorted))
    if is_unsorted[0]:
        return False
    filled_rows = 0
    for task in range(tasks):
        rows_before[task], filled_rows = filled_rows, filled_rows + rows_before[task]
    parallel_for(ctx, _fill_sorted, tasks, (job, _allocate(ctx, job, filled_rows), rows_before))
    return True


@jit
def _number_within_rows(source: _Entries, numbers: Array, row_sizes: Array) -> None:
    fill(row_sizes, 0, np.uint32(0), row_sizes.size)
    for entry in range(numbers.size):
        coming = _row(source, min(entry + _LOOKAHEAD, numbers.size - 1))
        prefetch_to_write(row_sizes, coming)
        row = _row(source, entry)
        if _at(row) >= _at(row_sizes.size):
            check_row(entry, row, row_sizes.size)
        number = row_sizes[_at(row)]
        numbers[_at(entry)], row_sizes[_at(row)] = number, number + 1


@jit
def _scatter(ctx: Context, task: int, tasks: int, job: _Job, out: _Entries, starts: Array) -> None:
    source, default, is_empty, destinations = job
    start, stop = _share(destinations.size, task, tasks)
    for entry in range(start, stop):
        destinations[_at(entry)] += starts[_at(_row(source, entry))]
    for entry in range(start, stop):
        coming = destinations[_at(min(entry + _LOOKAHEAD, stop - 1))]
        prefetch_to_write(out.indices, coming * _rank(out.rank))
        prefetch_to_write(out.values, coming)
        _move(out, destinations[_at(entry)], source, entry)
    start, stop = _share(is_empty.size, task, tasks)
    for row in range(start, stop):
        if is_empty[_at(row)]:
            _add_default(out, np.int64(starts[_at(row)]), row, default)


@jit
def _fill_unsorted(ctx: Context, job: _Job) -> None:
    source, _, is_empty, destinations = job
    # 32-bit counters keep twice as many rows in the cache.
    total = destinations.size + is_empty.size
    require(total < 2**32, "cannot sort {} entries and rows; the limit is 2**32", total)
    table = scratch(ctx, is_empty.size, np.uint32)
    _number_within_rows(source, destinations, table)
    place, filled_rows = 0, 0
    for row in range(table.size):  # each row's size becomes its start
        size = np.int64(table[row])
        table[row], is_empty[row] = place, size == 0
        place, filled_rows = place + max(int(size), 1), filled_rows + (size != 0)
    out = _allocate(ctx, job, filled_rows)
    is_large = out.indices.nbytes + out.values.nbytes >= _SHARED_SCATTER_BYTES
    tasks = _task_count(out) if is_large else 1
    parallel_for(ctx, _scatter, tasks, (tasks, job, out, table))


@jit
def _fill(ctx: Context, job: _Job) -> None:
    if not _fill_if_sorted(ctx, job):
        _fill_unsorted(ctx, job)


@jit
def sparse_fill_empty_rows(
    ctx: Context, indices: Tensor, values: Tensor, dense_shape: Tensor, default_value: Any
) -> None:
    check_ranks(indices.shape.size, values.shape.size, dense_shape.shape.size)
    count, rank = indices.shape[0], indices.shape[1]
    check_sizes(count, rank, values.data.size, dense_shape.data)
    is_empty = output(ctx, 2, (dense_shape.data[0],), np.bool_)
    rest = default_value, is_empty, output(ctx, 3, (count,), np.int64)
    if rank == 2:
        _fill(ctx, _Job(_Entries(indices.data, values.data, None), *rest))
    else:
        _fill(ctx, _Job(_Entries(indices.data, values.data, rank), *rest))

"""Rows in any order, by a counting sort.

Within the caches, threads that scatter into one output take lines from each other, so they gather
instead. Beyond them a scatter is faster, because it has fewer random accesses to wait for.
"""

from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.sparse_fill_empty_rows.cpu_entries import (
    Entries,
    Job,
    add_default,
    allocate,
    at,
    move,
    rank_of,
    row_of,
    share,
    task_count,
)
from opwright.ops.builtin.sparse_fill_empty_rows.definition import check_row
from opwright.ops.kernel import Context, jit, parallel_for, require, scratch
from opwright.ops.kernel.memory import fill, prefetch_to_write

jit(check_row)

_MOST_GATHERED_BYTES = 8 << 20
# Below this, another core spends longer fetching the entries than it saves.
_SHARED_GATHER_BYTES = 1 << 20
# How many entries ahead to ask for the lines that a random access will need.
_LOOKAHEAD = 24


@jit
def _count(source: Entries, entry: int, row_sizes: Array) -> Any:
    """Returns how many entries the row had before this one."""
    row = row_of(source, entry)
    if at(row) >= at(row_sizes.size):
        check_row(entry, row, row_sizes.size)
    earlier = row_sizes[at(row)]
    row_sizes[at(row)] = earlier + 1
    return earlier


@jit
def _lay_out(ctx: Context, job: Job, table: Array) -> tuple[Entries, Array]:
    """Turn each row's size into its start. Returns the output and the empty rows."""
    empty_rows = scratch(ctx, table.size, np.uint32)
    place, count = 0, 0
    for row in range(table.size):
        size = np.int64(table[at(row)])
        table[at(row)], job.is_empty[at(row)], empty_rows[at(count)] = place, size == 0, row
        place, count = place + max(int(size), 1), count + (size == 0)
    return allocate(ctx, job, table.size - count), empty_rows[:count]


@jit
def _add_defaults(job: Job, out: Entries, starts: Array, empty_rows: Array) -> None:
    for row in empty_rows:
        add_default(out, np.int64(starts[row]), np.int64(row), job.default)


@jit
def _gather(
    ctx: Context, task: int, tasks: int, source: Entries, out: Entries, origins: Array
) -> None:
    start, stop = share(origins.size, task, tasks)
    for place in range(start, stop):
        move(out, place, source, np.int64(origins[at(place)]))


@jit
def _fill_by_gathering(ctx: Context, job: Job, table: Array) -> None:
    source, _, _, destinations = job
    for entry in range(destinations.size):
        _count(source, entry, table)
    out, empty_rows = _lay_out(ctx, job, table)
    origins = scratch(ctx, out.values.size, np.uint32)
    fill(origins, 0, np.uint32(0), origins.size)  # an empty row copies an entry, to spare a branch
    for entry in range(destinations.size):
        place = np.int64(_count(source, entry, table))
        destinations[at(entry)], origins[at(place)] = place, entry
    tasks = task_count(out) if out.indices.nbytes >= _SHARED_GATHER_BYTES else 1
    parallel_for(ctx, _gather, tasks, (tasks, source, out, origins))
    _add_defaults(job, out, table, empty_rows)


@jit
def _scatter(
    ctx: Context, task: int, tasks: int, job: Job, out: Entries, starts: Array, empty_rows: Array
) -> None:
    source, _, _, destinations = job
    start, stop = share(destinations.size, task, tasks)
    for entry in range(start, stop):
        destinations[at(entry)] += starts[at(row_of(source, entry))]
    for entry in range(start, stop):
        coming = destinations[at(min(entry + _LOOKAHEAD, stop - 1))]
        prefetch_to_write(out.indices, coming * rank_of(out.rank))
        prefetch_to_write(out.values, coming)
        move(out, destinations[at(entry)], source, entry)
    start, stop = share(empty_rows.size, task, tasks)
    _add_defaults(job, out, starts, empty_rows[start:stop])


@jit
def _fill_by_scattering(ctx: Context, job: Job, table: Array) -> None:
    source, _, _, numbers = job
    for entry in range(numbers.size):
        prefetch_to_write(table, row_of(source, min(entry + _LOOKAHEAD, numbers.size - 1)))
        numbers[at(entry)] = _count(source, entry, table)
    out, empty_rows = _lay_out(ctx, job, table)
    tasks = task_count(out)
    parallel_for(ctx, _scatter, tasks, (tasks, job, out, table, empty_rows))


@jit
def fill_unsorted(ctx: Context, job: Job) -> None:
    # 32-bit counters keep twice as many rows in the cache.
    total = job.destinations.size + job.is_empty.size
    require(total < 2**32, "cannot sort {} entries and rows; the limit is 2**32", total)
    table = scratch(ctx, job.is_empty.size, np.uint32)
    fill(table, 0, np.uint32(0), table.size)
    if total * (8 * rank_of(job.source.rank) + job.source.values.itemsize) <= _MOST_GATHERED_BYTES:
        _fill_by_gathering(ctx, job, table)
    else:
        _fill_by_scattering(ctx, job, table)

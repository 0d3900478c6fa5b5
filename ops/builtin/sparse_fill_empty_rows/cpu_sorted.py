"""Rows that are already in order, which need no table.

One pass counts the distinct rows of each share of the entries. That tells every share where its
output starts.
"""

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
from opwright.ops.kernel import Context, jit, parallel_for, scratch
from opwright.ops.kernel.memory import copy, fill

# Shuffled rows are usually out of order this early, so look here before waking other threads.
_GLANCE = 16


@jit
def _inspect_rows(source: Entries, start: int, stop: int) -> int:
    """How many rows begin in these entries, or -1 if one is negative or out of order."""
    previous = row_of(source, start - 1) if start else -1
    count, signs = 0, 0
    for entry in range(start, stop):
        row = row_of(source, entry)
        count += row != previous
        signs |= row | (row - previous)
        previous = row
    return -1 if signs < 0 else count


@jit
def _count_rows(ctx: Context, task: int, source: Entries, counts: Array) -> None:
    start, stop = share(source.values.size, task, counts.size - 1)
    counts[task + 1] = _inspect_rows(source, start, stop)


@jit
def _add_empty_rows(job: Job, out: Entries, place: int, start: int, stop: int) -> int:
    """Returns the place after them."""
    for row in range(start, stop):
        add_default(out, place, row, job.default)
        job.is_empty[at(row)] = True
        place += 1
    return place


@jit
def _fill_share(ctx: Context, task: int, job: Job, out: Entries, rows_before: Array) -> None:
    source, _, is_empty, destinations = job
    tasks = rows_before.size - 1
    start, stop = share(destinations.size, task, tasks)
    next_row = row_of(source, start - 1) + 1 if start else 0
    end_row = is_empty.size if task == tasks - 1 else row_of(source, stop - 1) + 1
    fill(is_empty, next_row, False, end_row - next_row)
    place = start + next_row - rows_before[task]
    if end_row - next_row == rows_before[task + 1] - rows_before[task]:  # no row here is empty
        rank = rank_of(source.rank)
        copy(out.indices, place * rank, source.indices, start * rank, (stop - start) * rank)
        copy(out.values, place, source.values, start, stop - start)
        for entry in range(start, stop):
            destinations[at(entry)] = place + entry - start
        return
    for entry in range(start, stop):
        row = row_of(source, entry)
        if row > next_row:
            place = _add_empty_rows(job, out, place, next_row, row)
        move(out, place, source, entry)
        destinations[at(entry)] = place
        place, next_row = place + 1, row + 1
    _add_empty_rows(job, out, place, next_row, end_row)


@jit
def fill_if_sorted(ctx: Context, job: Job) -> bool:
    """Writes nothing, and returns False, unless the rows are in order and in range."""
    source, count = job.source, job.destinations.size
    if count and row_of(source, count - 1) >= job.is_empty.size:
        return False
    if _inspect_rows(source, 0, min(count, _GLANCE)) < 0:
        return False
    tasks = task_count(source)
    rows_before = scratch(ctx, tasks + 1, np.int64)
    parallel_for(ctx, _count_rows, tasks, (source, rows_before))
    rows_before[0] = 0
    for task in range(tasks):
        if rows_before[task + 1] < 0:
            return False
        rows_before[task + 1] += rows_before[task]
    parallel_for(
        ctx, _fill_share, tasks, (job, allocate(ctx, job, rows_before[tasks]), rows_before)
    )
    return True

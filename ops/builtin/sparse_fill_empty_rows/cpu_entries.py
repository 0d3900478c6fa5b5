"""Reading and writing the entries of a sparse tensor."""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.kernel import Context, jit, output, simd
from opwright.ops.kernel.memory import (
    task_bytes,
)

# Unsigned, so that Numba emits no test for an index that counts from the end.
at = np.uint64


class Entries(NamedTuple):
    indices: Array
    values: Array
    rank: int | None
    """None for 2, which thereby gets code of its own, with the rank as a constant."""


class Job(NamedTuple):
    source: Entries
    default: Any
    is_empty: Array
    destinations: Array


@jit
def rank_of(given: int | None) -> int:
    return 2 if given is None else given


@jit
def row_of(source: Entries, entry: int) -> Any:
    return source.indices[at(entry * rank_of(source.rank))]


@jit
def move(out: Entries, place: Any, source: Entries, entry: Any) -> None:
    out.values[at(place)] = source.values[at(entry)]
    rank = rank_of(source.rank)
    if rank % 2:
        out.indices[at(rank * place)] = row_of(source, entry)
    for column in range(rank % 2, rank, 2):
        pair = simd.load(source.indices, rank * entry + column, 2)
        simd.store(out.indices, rank * place + column, pair)


@jit
def add_default(out: Entries, place: Any, row: Any, default: Any) -> None:
    out.values[at(place)] = default
    rank = rank_of(out.rank)
    # The loop compiles to a call of memset. These two stores let ranks 1 and 2 skip it.
    out.indices[at(rank * place + rank - 1)] = 0
    out.indices[at(rank * place)] = row
    for column in range(1, rank - 1):
        out.indices[at(rank * place + column)] = 0


@jit
def share(total: int, task: int, tasks: int) -> tuple[int, int]:
    size = (total + tasks - 1) // tasks
    return min(task * size, total), min((task + 1) * size, total)


@jit
def task_count(source: Entries) -> int:
    size = source.indices.nbytes + source.values.nbytes
    return int(max(size // task_bytes(size), 1))


@jit
def allocate(ctx: Context, job: Job, filled_rows: int) -> Entries:
    count, rank = job.destinations.size + job.is_empty.size - filled_rows, job.source.rank
    indices = output(ctx, 0, (count, rank_of(rank)), np.int64)
    return Entries(indices, output(ctx, 1, (count,), job.source.values.dtype), rank)

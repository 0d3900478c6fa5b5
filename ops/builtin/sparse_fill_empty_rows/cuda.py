"""The SparseFillEmptyRows kernel for CUDA.

An entry's place is its position in row order plus the number of empty rows before it. The host
reads back one summary, which it needs for the outputs' length. Unsorted rows take a merge sort.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from opwright.models.dtypes import Array
from opwright.ops.builtin.sparse_fill_empty_rows.cpu import checked_sizes
from opwright.ops.builtin.sparse_fill_empty_rows.definition import check_row
from opwright.ops.cuda import compiled, device_scratch, launcher, output, read, reads_on_host
from opwright.ops.cuda.indexing import blocks_of, program
from opwright.ops.kernel import Context, Tensor, jit

_PER_PROGRAM = 256
_BLOCK = tl.constexpr(_PER_PROGRAM)


class _Entries(NamedTuple):
    indices: Array
    data: Array
    length: int
    rank: int


class _Order(NamedTuple):
    entries: Array
    is_used: bool
    """False while entries are taken as they come."""


@triton.jit
def _own_block(count):
    index = program() * _BLOCK + tl.arange(0, _BLOCK)
    return index, index < count


@triton.jit
def _reset(is_empty, row_count, summary, summary_size):
    index, is_inside = _own_block(row_count)
    tl.store(is_empty + index, 1, is_inside)
    tl.store(summary + index, 0, index < summary_size)


@triton.jit
def _entry_at(source, order, position, is_inside):
    """An entry and its row."""
    entry = position
    if order is not None:
        entry = tl.load(order.entries + position, is_inside & order.is_used, position)
    return entry, tl.load(source.indices + entry * source.rank, is_inside, 0)


@triton.jit
def _search(source, order, low, high, row):
    """The first position in a sorted range whose row is at least `row`."""
    while tl.max(high - low) > 0:
        is_open, middle = low < high, (low + high) // 2
        is_below = _entry_at(source, order, middle, is_open)[1] < row
        low = tl.where(is_open & is_below, middle + 1, low)
        high = tl.where(is_open & ~is_below, middle, high)
    return low


@triton.jit
def _inspect_rows(source, is_empty, row_count, invalid_from_end, is_unsorted):
    entry, is_inside = _own_block(source.length)
    row = _entry_at(source, None, entry, is_inside)[1]
    previous = _entry_at(source, None, entry - 1, is_inside & (entry > 0))[1]
    is_valid = (row >= 0) & (row < row_count)
    tl.store(is_empty + row, 0, is_inside & is_valid)
    distance = tl.where(is_inside & ~is_valid, source.length - entry, 0)
    tl.atomic_max(invalid_from_end, tl.max(distance))
    tl.atomic_max(is_unsorted, tl.max((row < previous).to(tl.int64)))


@triton.jit
def _count_within_blocks(is_empty, row_count, within_block, block_totals):
    row, is_inside = _own_block(row_count)
    flags = tl.load(is_empty + row, is_inside, 0).to(tl.int64)
    tl.store(within_block + row, tl.cumsum(flags) - flags, is_inside)
    tl.store(block_totals + program(), tl.sum(flags))


@triton.jit
def _count_before_blocks(block_totals, block_count, before_block, empty_count):
    total = tl.zeros((), tl.int64)
    for first in range(0, block_count, _BLOCK):
        block = first + tl.arange(0, _BLOCK)
        counts = tl.load(block_totals + block, block < block_count, 0)
        tl.store(before_block + block, total + tl.cumsum(counts) - counts, block < block_count)
        total += tl.sum(counts)
    tl.store(empty_count, total)


@triton.jit
def _merge(source, order, merged, run):
    """Merge neighbouring sorted runs. Of equal rows, those of the left run go first."""
    position, is_inside = _own_block(source.length)
    entry, row = _entry_at(source, order, position, is_inside)
    is_left = position // run % 2 == 0
    low = tl.minimum(((position // run) ^ 1) * run, source.length)
    high = tl.where(is_inside, tl.minimum(low + run, source.length), low)
    ahead = _search(source, order, low, high, tl.where(is_left, row, row + 1)) - low
    tl.store(merged + tl.where(is_left, position, position - run) + ahead, entry, is_inside)


@triton.jit
def _empty_rows_before(tables, row, is_inside):
    within_block, before_block = tables
    return tl.load(within_block + row, is_inside) + tl.load(before_block + row // _BLOCK, is_inside)


@triton.jit
def _place_entries(source, order, out, tables, destinations):
    position, is_inside = _own_block(source.length)
    entry, row = _entry_at(source, order, position, is_inside)
    place = position + _empty_rows_before(tables, row, is_inside)
    tl.store(destinations + entry, place, is_inside)
    tl.store(out.data + place, tl.load(source.data + entry, is_inside), is_inside)
    for column in range(source.rank):
        index = tl.load(source.indices + entry * source.rank + column, is_inside)
        tl.store(out.indices + place * out.rank + column, index, is_inside)


@triton.jit
def _place_defaults(source, order, out, tables, is_empty, row_count, default):
    row, is_inside = _own_block(row_count)
    is_added = tl.load(is_empty + row, is_inside, 0) != 0
    place = _search(source, order, row * 0, tl.where(is_added, source.length, 0), row)
    place += _empty_rows_before(tables, row, is_added)
    tl.store(out.data + place, default, is_added)
    tl.store(out.indices + place * out.rank, row, is_added)
    for column in range(1, out.rank):
        tl.store(out.indices + place * out.rank + column, 0, is_added)


_launch_reset, _launch_inspection = launcher(_reset), launcher(_inspect_rows)
_launch_count_within = launcher(_count_within_blocks)
_launch_count_before = launcher(_count_before_blocks)
_launch_merge = launcher(_merge)
_launch_entries, _launch_defaults = launcher(_place_entries), launcher(_place_defaults)


@jit
def _sorted(ctx: Context, source: _Entries) -> _Order:
    order = _Order(device_scratch(ctx, source.length, np.int64), False)
    merged, run = device_scratch(ctx, source.length, np.int64), 1
    while run < source.length:
        _launch_merge(ctx, blocks_of(source.length, _PER_PROGRAM), (source, order, merged, run))
        order, merged, run = _Order(merged, True), order.entries, 2 * run
    return order


@compiled
@reads_on_host("dense_shape")
def sparse_fill_empty_rows(
    ctx: Context, indices: Tensor, values: Tensor, dense_shape: Tensor, default_value: Any
) -> None:
    count, rank = checked_sizes(indices, values, dense_shape)
    source, row_count = _Entries(indices.data, values.data, count, rank), dense_shape.data[0]
    row_blocks, entry_blocks = blocks_of(row_count, _PER_PROGRAM), blocks_of(count, _PER_PROGRAM)
    is_empty, summary = output(ctx, 2, (row_count,), np.bool_), device_scratch(ctx, 3, np.int64)
    within_block = device_scratch(ctx, row_count, np.int64)
    block_totals = device_scratch(ctx, row_blocks, np.int64)
    before_block = device_scratch(ctx, row_blocks, np.int64)

    _launch_reset(ctx, max(row_blocks, 1), (is_empty, row_count, summary, summary.size))
    _launch_inspection(ctx, entry_blocks, (source, is_empty, row_count, summary, summary[1:]))
    _launch_count_within(ctx, row_blocks, (is_empty, row_count, within_block, block_totals))
    _launch_count_before(ctx, 1, (block_totals, row_blocks, before_block, summary[2:]))
    invalid_from_end, is_unsorted, empty_count = read(ctx, summary)
    if invalid_from_end:
        entry = count - invalid_from_end
        check_row(entry, read(ctx, indices.data[entry * rank :][:1])[0], row_count)

    order = _sorted(ctx, source) if is_unsorted else _Order(summary[:0], False)
    length = count + empty_count
    out_indices = output(ctx, 0, (length, rank), np.int64)
    out = _Entries(out_indices, output(ctx, 1, (length,), values.data.dtype), length, rank)
    shared = (source, order, out, (within_block, before_block))
    _launch_entries(ctx, entry_blocks, (*shared, output(ctx, 3, (count,), np.int64)))
    _launch_defaults(ctx, row_blocks, (*shared, is_empty, row_count, default_value))

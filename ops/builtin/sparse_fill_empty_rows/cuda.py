"""The SparseFillEmptyRows kernel for CUDA.

An entry's place is its position in row order plus the number of empty rows before it. The host
reads back one summary, which it needs for the outputs' length. Unsorted rows take a merge sort.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from opwright.models.dtypes import INT64, Array
from opwright.ops.builtin.sparse_fill_empty_rows.definition import (
    check_ranks,
    check_row,
    check_sizes,
)
from opwright.ops.cuda import Buffer, Context, reads_on_host
from opwright.ops.cuda.tiles import program

_BLOCK = tl.constexpr(256)


class _Entries(NamedTuple):
    indices: Buffer
    data: Buffer
    length: int
    rank: int


@triton.jit
def _own_block(count):
    index = program() * _BLOCK + tl.arange(0, _BLOCK)
    return index, index < count


@triton.jit
def _fill(out, count, value):
    index, is_inside = _own_block(count)
    tl.store(out + index, value, is_inside)


@triton.jit
def _entry_at(source, order, position, is_inside):
    """An entry and its row. `order` is None while entries are taken as they come."""
    entry = position
    if order is not None:
        entry = tl.load(order + position, is_inside, 0)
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


def _blocks(count: int) -> int:
    return int(triton.cdiv(count, _BLOCK.value))


def _sort(ctx: Context, source: _Entries) -> Buffer | None:
    buffers = [ctx.scratch(source.length, INT64) for _ in range(2)]
    order = None
    for step in range((source.length - 1).bit_length()):
        ctx.launch(_merge, _blocks(source.length), source, order, buffers[step % 2], 1 << step)
        order = buffers[step % 2]
    return order


@reads_on_host("dense_shape")
def sparse_fill_empty_rows(
    ctx: Context, indices: Buffer, values: Buffer, dense_shape: Array, default_value: Any
) -> None:
    check_ranks(len(indices.shape), len(values.shape), dense_shape.ndim)
    count, rank = indices.shape
    check_sizes(count, rank, values.size, dense_shape)
    source, row_count = _Entries(indices, values.bits(), count, rank), int(dense_shape[0])
    is_empty, blocks = ctx.output(2, (row_count,)), _blocks(row_count)
    summary, block_totals = ctx.scratch(3, INT64), ctx.scratch(blocks, INT64)
    tables = ctx.scratch(row_count, INT64), ctx.scratch(blocks, INT64)
    fields = [summary.element(index) for index in range(summary.size)]

    ctx.launch(_fill, 1, summary, summary.size, 0)
    ctx.launch(_fill, blocks, is_empty, row_count, 1)
    ctx.launch(_inspect_rows, _blocks(count), source, is_empty, row_count, *fields[:2])
    ctx.launch(_count_within_blocks, blocks, is_empty, row_count, tables[0], block_totals)
    ctx.launch(_count_before_blocks, 1, block_totals, blocks, tables[1], fields[2])
    invalid_from_end, is_unsorted, empty_count = ctx.read(summary).tolist()
    if invalid_from_end:
        entry = count - invalid_from_end
        check_row(entry, int(ctx.read(indices.element(entry * rank))), row_count)

    order, length = _sort(ctx, source) if is_unsorted else None, count + empty_count
    out = _Entries(ctx.output(0, (length, rank)), ctx.output(1, (length,)).bits(), length, rank)
    shared, default = (source, order, out, tables), default_value.view(out.data.dtype)
    ctx.launch(_place_entries, _blocks(count), *shared, ctx.output(3, (count,)))
    ctx.launch(_place_defaults, blocks, *shared, is_empty, row_count, default)

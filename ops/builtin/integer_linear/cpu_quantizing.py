"""Finding the range of x and rounding it to bytes, bit for bit as onnxruntime does."""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.integer_linear.definition import GROUP, HIGHEST_BYTE, grid_between
from opwright.ops.builtin.linear_layer.cpu_blocks import ceiling
from opwright.ops.kernel import Context, jit, parallel_for, scratch, simd
from opwright.ops.kernel.lanes import ROUNDER, lowest_bytes
from opwright.ops.kernel.native import CACHE_LINE, address_of, array_at, jit_inline
from opwright.ops.kernel.simd_math import ZERO, larger, largest
from opwright.ops.kernel.tiles import WIDTH

jit(grid_between)

# Less than this is not worth waking another thread for.
_FEWEST_ELEMENTS_PER_TASK = 1 << 14
_MOST_TASKS = 16
# Four registers for each end of the range, so that no comparison waits for the one before.
_SEARCH_WIDTH = 2 * WIDTH


class Grid(NamedTuple):
    scale: np.float32
    zero: np.float32


class Bytes(NamedTuple):
    """Some quantized rows."""

    words: Array
    stride: int
    """In words."""
    sums: Array
    """Of each row. Empty if the weights have no zero points."""


@jit_inline
def widened(lowest: Any, highest: Any, values: Any) -> tuple[Any, Any]:
    """A range for each lane. A NaN does not count."""
    return simd.select(values < lowest, values, lowest), larger(values, highest)


@jit_inline
def note_range(ranges: Array, task: int, lowest: Any, highest: Any) -> None:
    ranges[2 * task], ranges[2 * task + 1] = -largest(ZERO - lowest), largest(highest)


@jit
def grid_of_ranges(ranges: Array) -> Grid:
    lowest = highest = ZERO
    for end in ranges:
        lowest, highest = min(lowest, end), max(highest, end)
    scale, zero = grid_between(lowest, highest)
    return Grid(scale, zero)


@jit_inline
def _task_count(elements: int) -> int:
    count = min(ceiling(elements, _FEWEST_ELEMENTS_PER_TASK), _MOST_TASKS)
    return count + count % 2 if count > 1 else count


@jit
def _search_task(ctx: Context, task: int, x: Array, ranges: Array) -> None:
    share = ceiling(x.size, ranges.size // 2 * _SEARCH_WIDTH) * _SEARCH_WIDTH
    part = x[task * share : (task + 1) * share]
    whole, zeros = part.size // _SEARCH_WIDTH, simd.splat(ZERO, _SEARCH_WIDTH)
    rest = simd.load_first(part, whole * _SEARCH_WIDTH, _SEARCH_WIDTH, part.size % _SEARCH_WIDTH)
    lowest, highest = widened(zeros, zeros, rest)
    for index in range(whole):
        values = simd.load(part, index * _SEARCH_WIDTH, _SEARCH_WIDTH)
        lowest, highest = widened(lowest, highest, values)
    note_range(ranges, task, lowest, highest)


@jit
def find_grid(ctx: Context, x: Array) -> Grid:
    tasks = _task_count(x.size)
    ranges = scratch(ctx, 2 * tasks, np.float32)
    parallel_for(ctx, _search_task, tasks, (x, ranges))
    return grid_of_ranges(ranges)


@jit_inline
def _shifted_steps(values: Any, grid: Grid) -> Any:
    """It divides, because the scale's inverse would round some values the other way."""
    steps, top = larger(values / grid.scale, ZERO - grid.zero), HIGHEST_BYTE - grid.zero
    return simd.select(steps < top, steps, top) + ROUNDER


@jit_inline
def rounded_to(grid: Grid, values: Any) -> Any:
    return (_shifted_steps(values, grid) - ROUNDER) * grid.scale


@jit
def allocate_bytes(ctx: Context, rows: int, depth: int, has_sums: bool) -> Bytes:
    # An odd number of cache lines, so that the rows of a tile fall into different sets.
    stride = (ceiling(depth, CACHE_LINE) | 1) * CACHE_LINE // GROUP
    memory = scratch(ctx, rows * (stride + has_sums), np.int32)
    return Bytes(memory[: rows * stride], stride, memory[rows * stride :])


@jit
def quantize_rows(x: Array, depth: int, grid: Grid, target: Bytes, first: int, last: int) -> None:
    whole = depth // WIDTH * WIDTH
    for row in range(first, last):
        start = row * depth
        out = array_at(address_of(target.words) + row * target.stride * GROUP, depth, np.uint8)
        for index in range(depth // WIDTH):
            steps = _shifted_steps(simd.load(x, start + index * WIDTH, WIDTH), grid)
            simd.store(out, index * WIDTH, lowest_bytes(steps + grid.zero, False))
        if whole < depth:
            steps = _shifted_steps(simd.load_first(x, start + whole, WIDTH, depth - whole), grid)
            simd.store_first(out, whole, lowest_bytes(steps + grid.zero, False), depth - whole)
        if target.sums.size:
            total = np.int64(0)
            for index in range(depth):
                total += np.int64(out[index])
            target.sums[row] = total


@jit
def _quantize_task(
    ctx: Context, task: int, tasks: int, x: Array, depth: int, grid: Grid, target: Bytes
) -> None:
    rows = target.words.size // target.stride
    quantize_rows(x, depth, grid, target, task * rows // tasks, (task + 1) * rows // tasks)


@jit
def quantize_all(ctx: Context, x: Array, depth: int, grid: Grid, target: Bytes) -> None:
    tasks = max(_task_count(x.size), 1)
    parallel_for(ctx, _quantize_task, tasks, (tasks, x, depth, grid, target))

"""The loops of a product of bytes.

The weights are stored as the tiles read them, and a panel is a quarter the size of a float one. So
nothing is copied, and each tile goes down the whole depth at once. With many rows, a task quantizes
a few of them and takes them through every panel. With few, they are quantized first, and a task
takes them all through a few panels.
"""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.integer_linear.cpu_quantizing import (
    Bytes,
    Grid,
    allocate_bytes,
    note_range,
    quantize_all,
    quantize_rows,
    rounded_to,
    widened,
)
from opwright.ops.builtin.integer_linear.definition import GROUP, PANEL_WIDTH
from opwright.ops.builtin.linear_layer.cpu_activations import NO_ACTIVATION, activate
from opwright.ops.builtin.linear_layer.cpu_blocks import TASK_MULTIPLE, TASKS_WANTED, ceiling
from opwright.ops.kernel import Context, jit, parallel_for, scratch, simd, tiles
from opwright.ops.kernel.integers import HAS_BYTE_PRODUCTS, as_float32
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import address_of, array_at, jit_inline
from opwright.ops.kernel.simd_math import ZERO
from opwright.ops.kernel.tiles import TILE_SIZE, WIDTH, add_product_of_bytes, store_tile, tile_of

# Without an instruction for bytes, the widened factors need registers too.
_HEIGHT = tiles.HEIGHT if HAS_BYTE_PRODUCTS or simd.VECTOR_REGISTERS == 32 else 4
_STEP_BYTES = PANEL_WIDTH * GROUP
# An activation is a long chain of steps, so it takes many registers at once to keep the CPU busy.
_ACTIVATED_AT_ONCE = (4 if simd.VECTOR_REGISTERS == 32 else 2) * WIDTH
# From here on, tasks share out the rows and not the columns.
_MANY_ROWS = 256
_MOST_TASK_ROWS, _FEWEST_ROW_TASKS = 64, 8
# In multiplications.
_SMALLEST_SHARED_WORK, _WORK_PER_TASK = 1 << 20, 1 << 22


class Operands(NamedTuple):
    x: Array
    grid: Grid
    rows: int
    depth: int
    panels: Array
    scales: Array
    sums: Array
    zero_points: Array
    """In int32, of the weights as signed bytes. It may be empty."""


class Results(NamedTuple):
    is_rounded: bool
    rounding: Grid
    bias: Array
    activation: int
    residual: Array
    """This and the bias may be empty."""
    places: Array
    """For each panel: its output's address and width, and its first column there."""
    needs_range: bool


class _Columns(NamedTuple):
    """What the tiles of one column have in common."""

    first: int
    factors: Any
    bias: Any
    out: Array
    """From this column of the first row on."""
    out_stride: int


def _adder(height: int, shorter: Any) -> Any:
    @jit_inline
    def add_rows(sums: Array, rows: int, start: Any, factors: tuple[Any, ...]) -> None:
        if rows != height:
            shorter(sums, rows, start, factors)
            return
        x, stride, panel, steps, ahead, pace = factors
        tile = tile_of(height, start)
        tile = add_product_of_bytes(tile, x, stride, panel, _STEP_BYTES, steps, ahead, pace)
        store_tile(sums, 0, tile)

    return add_rows


# A loop for each height, so that the last few rows cost only their share.
_multiply_tile: Any = jit_inline(lambda sums, rows, start, factors: None)
for _height in range(1, _HEIGHT + 1):
    _multiply_tile = _adder(_height, _multiply_tile)


@jit_inline
def _correct_for_zero_points(sums: Array, row_sums: Array, zero_points: Array) -> None:
    zeros = simd.load_first(zero_points, 0, WIDTH, zero_points.size)
    for row in range(row_sums.size):
        simd.store(sums, row * WIDTH, simd.load(sums, row * WIDTH, WIDTH) - zeros * row_sums[row])


@jit_inline
def _scaled_row(at: _Columns, sums: Array, row: int) -> Any:
    return as_float32(simd.load(sums, row * WIDTH, WIDTH)) * at.factors


@jit_inline
def _write_row(results: Results, at: _Columns, row: int, result: Any, count: int) -> Any:
    place = row * at.out_stride
    if results.residual.size:
        result = result + simd.load_first(results.residual, place + at.first, WIDTH, count)
    simd.store_first(at.out, place, result, count)
    return result


@jit_inline
def _write_tile(
    results: Results,
    at: _Columns,
    sums: Array,
    top: int,
    rows: int,
    count: int,
    ends: tuple[Any, Any],
) -> tuple[Any, Any]:
    """Returns the range so far. Lanes past the last column hold zeros, which do not widen it."""
    floats = array_at(address_of(sums), TILE_SIZE, np.float32)
    for row in range(rows):
        result = _scaled_row(at, sums, row)
        if results.is_rounded:
            result = rounded_to(results.rounding, result)
        simd.store(floats, row * WIDTH, result + at.bias)
    for place in range(0, rows * WIDTH, _ACTIVATED_AT_ONCE):
        left = rows * WIDTH - place
        values = simd.load_first(floats, place, _ACTIVATED_AT_ONCE, left)
        simd.store_first(floats, place, activate(values, results.activation), left)
    for row in range(rows):
        result = _write_row(results, at, top + row, simd.load(floats, row * WIDTH, WIDTH), count)
        ends = widened(ends[0], ends[1], result)
    return ends


@jit_inline
def _columns_at(operands: Operands, results: Results, column: int) -> _Columns:
    count, entry = operands.scales.size - column, column // PANEL_WIDTH * 3
    address, width = results.places[entry], results.places[entry + 1]
    out = array_at(address, operands.rows * width, np.float32)
    return _Columns(
        column,
        simd.load_first(operands.scales, column, WIDTH, count) * operands.grid.scale,
        simd.load_first(results.bias, column, WIDTH, results.bias.size - column),
        out[results.places[entry + 2] + column % PANEL_WIDTH :],
        width,
    )


@jit
def _multiply_task(
    ctx: Context,
    task: int,
    tasks: int,
    operands: Operands,
    results: Results,
    x: Bytes,
    ranges: Array,
) -> None:
    columns, steps = operands.scales.size, operands.depth // GROUP
    top, rows, left, right = 0, operands.rows, 0, columns
    if rows >= _MANY_ROWS:
        down = ceiling(rows, _HEIGHT)
        top = task * down // tasks * _HEIGHT
        rows = min((task + 1) * down // tasks * _HEIGHT, rows) - top
        x = allocate_bytes(ctx, rows, operands.depth, operands.zero_points.size > 0)
        quantize_rows(operands.x[top * operands.depth :], operands.depth, operands.grid, x, 0, rows)
    else:
        panels = ceiling(columns, PANEL_WIDTH)
        left = task * panels // tasks * PANEL_WIDTH
        right = min((task + 1) * panels // tasks * PANEL_WIDTH, columns)
    sums, zero = scratch(ctx, TILE_SIZE, np.int32), np.int32(operands.grid.zero)
    is_plain = not (
        results.is_rounded or results.needs_range or results.activation != NO_ACTIVATION
    )
    ends = simd.splat(ZERO, WIDTH), simd.splat(ZERO, WIDTH)
    # The tiles of a panel each fetch their share of the next one.
    pace = ceiling(_STEP_BYTES, ceiling(rows, _HEIGHT))
    for column in range(left, right, WIDTH):
        at, count = _columns_at(operands, results, column), columns - column
        first_byte = column // PANEL_WIDTH * steps * _STEP_BYTES + column % PANEL_WIDTH * GROUP
        panel, ahead = operands.panels[first_byte:], steps * _STEP_BYTES
        start = simd.load_first(operands.sums, column, WIDTH, count) * -zero
        for row in range(0, rows, _HEIGHT):
            height = min(rows - row, _HEIGHT)
            for index in range(_HEIGHT):
                place = (top + row + index) * at.out_stride
                prefetch(at.out, place, WIDTH)
                if results.residual.size:
                    prefetch(results.residual, place + column, WIDTH)
            words = x.words[row * x.stride :]
            _multiply_tile(sums, height, start, (words, x.stride, panel, steps, ahead, pace))
            ahead += steps * pace
            if x.sums.size:
                zero_points = operands.zero_points[column:]
                _correct_for_zero_points(sums, x.sums[row : row + height], zero_points)
            # With constant sizes, the loops are unrolled and need no masks.
            if count < WIDTH or height < _HEIGHT:
                ends = _write_tile(results, at, sums, top + row, height, count, ends)
            elif not is_plain:
                ends = _write_tile(results, at, sums, top + row, _HEIGHT, WIDTH, ends)
            else:
                for index in range(_HEIGHT):
                    result = _scaled_row(at, sums, index) + at.bias
                    _write_row(results, at, top + row + index, result, WIDTH)
    note_range(ranges, task, ends[0], ends[1])


@jit_inline
def _task_count(rows: int, depth: int, columns: int) -> int:
    if rows >= _MANY_ROWS:
        tasks = max(ceiling(rows, _MOST_TASK_ROWS), _FEWEST_ROW_TASKS)
        return ceiling(tasks, TASK_MULTIPLE) * TASK_MULTIPLE
    work = max(rows, _HEIGHT) * depth * columns
    if work < _SMALLEST_SHARED_WORK:
        return 1
    tasks = ceiling(work, _WORK_PER_TASK * TASK_MULTIPLE) * TASK_MULTIPLE
    return min(tasks, TASKS_WANTED, ceiling(columns, PANEL_WIDTH))


@jit
def multiply(ctx: Context, operands: Operands, results: Results) -> Array:
    """Returns the ends of each task's range, if that is needed."""
    x, grid, rows, depth, _, scales, _, zero_points = operands
    tasks = _task_count(rows, depth, scales.size) if rows and scales.size else 0
    shared_rows = rows if tasks and rows < _MANY_ROWS else 0
    shared = allocate_bytes(ctx, shared_rows, depth, zero_points.size > 0)
    if shared_rows:
        quantize_all(ctx, x, depth, grid, shared)
    ranges = scratch(ctx, 2 * tasks, np.float32)
    parallel_for(ctx, _multiply_task, tasks, (tasks, operands, results, shared, ranges))
    return ranges

"""The Linear kernel.

A task owns a block of rows and as many panels as stay in the second cache. Each tile of rows passes
over all of them at full depth, so a result is written once, with all that is applied to it.
"""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear.cpu_activations import activate
from opwright.ops.builtin.linear.definition import PANEL_WIDTH, check_panels
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, require, scratch, simd
from opwright.ops.kernel.broadcast import size_from_end
from opwright.ops.kernel.integers import as_float32
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.tensors import check_residual, or_empty
from opwright.ops.kernel.tiles import (
    HEIGHT,
    TILE_SIZE,
    WIDTH,
    add_product,
    store_tile,
    zero_tile,
)

jit(check_panels)

_WEIGHT_BYTES_PER_TASK = 400 << 10
_MOST_ROWS = 512
_TASKS_WANTED = 24
_MOST_PREFETCHED = 1024


class Epilogue(NamedTuple):
    """What becomes of the sums. An absent input is empty."""

    bias: Array
    residual: Array
    out: Array
    activation: int


class Problem(NamedTuple):
    x: Array
    """float32, or int32 that each hold two int16. So are the panels."""
    panels: Array
    row_scales: Array
    """What integer sums are multiplied by, with `column_scales`. Empty for float32."""
    column_scales: Array
    rows: int
    depth: int
    columns: int
    epilogue: Epilogue


@jit_inline
def _ceiling(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def _multiplier(height: int, shorter: Any) -> Any:
    @jit_inline
    def multiply_rows(sums: Array, rows: int, x: Array, panel: Array, depth: int) -> None:
        if rows == height:
            tile = add_product(
                zero_tile(height, x.dtype), x, 0, depth, 1, panel, 0, PANEL_WIDTH, depth, WIDTH
            )
            store_tile(sums, 0, tile)
        else:
            shorter(sums, rows, x, panel, depth)

    return multiply_rows


# A loop for each height, so that a few rows, as in decoding, cost only their share.
_multiply: Any = jit_inline(lambda sums, rows, x, panel, depth: None)
for _height in range(1, HEIGHT + 1):
    _multiply = _multiplier(_height, _multiply)


@jit_inline
def _compute_tile(problem: Problem, sums: Array, row: int, rows: int, column: int) -> None:
    bias, residual, out, activation = problem.epilogue
    start, within = row * problem.columns + column, column % PANEL_WIDTH
    for place in range(start, start + rows * problem.columns, problem.columns):
        prefetch(out, place, WIDTH)
        prefetch(residual, place, WIDTH if residual.size else 0)
    panel = problem.panels[(column - within) * problem.depth + within :]
    _multiply(sums, rows, problem.x[row * problem.depth :], panel, problem.depth)
    for index in range(rows):
        place = start + index * problem.columns
        result = as_float32(simd.load(sums, index * WIDTH, WIDTH))
        if problem.row_scales.size:
            scales = simd.load(problem.column_scales, column, WIDTH)
            result = result * scales * problem.row_scales[row + index]
        if bias.size:
            result = result + simd.load(bias, column, WIDTH)
        result = activate(result, activation)
        if residual.size:
            result = result + simd.load(residual, place, WIDTH)
        simd.store(out, place, result)


@jit
def _compute_block(
    ctx: Context, task: int, problem: Problem, rows_per_task: int, columns_per_task: int
) -> None:
    down = _ceiling(problem.rows, rows_per_task)
    first_row, first_column = task % down * rows_per_task, task // down * columns_per_task
    last_row = min(first_row + rows_per_task, problem.rows)
    tiles = min(columns_per_task, problem.columns - first_column) // WIDTH
    share = _ceiling(HEIGHT * problem.depth, tiles)
    sums = scratch(ctx, TILE_SIZE, problem.x.dtype)
    for row in range(first_row, last_row, HEIGHT):
        for tile in range(tiles):
            if row + HEIGHT < last_row:
                following = (row + HEIGHT) * problem.depth + tile * share
                prefetch(problem.x, following, min(share, _MOST_PREFETCHED))
            _compute_tile(
                problem, sums, row, min(last_row - row, HEIGHT), first_column + tile * WIDTH
            )


@jit
def multiply(ctx: Context, problem: Problem) -> None:
    # Equal blocks, and enough of them, so that the threads finish together.
    rows, count = problem.rows, problem.columns // PANEL_WIDTH
    down = _ceiling(rows, _MOST_ROWS)
    rows_per_task = _ceiling(rows, down * HEIGHT) * HEIGHT
    most_panels = max(_WEIGHT_BYTES_PER_TASK // max(4 * problem.depth * PANEL_WIDTH, 1), 1)
    across = max(_ceiling(count, most_panels), min(_ceiling(_TASKS_WANTED, down), count))
    columns_per_task = _ceiling(count, across) * PANEL_WIDTH
    tasks = _ceiling(rows, rows_per_task) * _ceiling(problem.columns, columns_per_task)
    parallel_for(ctx, _compute_block, tasks, (problem, rows_per_task, columns_per_task))


@jit
def start_result(
    ctx: Context,
    x: Tensor,
    columns: int,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: int,
) -> Epilogue:
    """Check what is added to the product, and allocate the output."""
    shape = x.shape  # the kernel's own copy
    shape[-1] = columns
    if bias is not None:
        is_vector = bias.shape.size == 1 and bias.data.size == columns
        require(is_vector, "bias must have one value for each column")
    check_residual(residual, shape)
    out = output(ctx, 0, shape, np.float32)
    offsets, addends = or_empty(ctx, bias, np.float32), or_empty(ctx, residual, np.float32)
    return Epilogue(offsets.data, addends.data, out, activation)


@jit
def linear(
    ctx: Context,
    x: Tensor,
    panels: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: int,
) -> None:
    depth, layout = size_from_end(x.shape, 0), panels.shape
    check_panels(
        x.shape.size, depth, layout.size, size_from_end(layout, 1), size_from_end(layout, 0)
    )
    columns = layout[0] * PANEL_WIDTH
    epilogue = start_result(ctx, x, columns, bias, residual, activation)
    if epilogue.out.size:
        rows, unscaled = epilogue.out.size // columns, panels.data[:0]
        multiply(
            ctx, Problem(x.data, panels.data, unscaled, unscaled, rows, depth, columns, epilogue)
        )

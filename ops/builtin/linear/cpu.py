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
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.tensors import or_empty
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


class _Problem(NamedTuple):
    x: Array
    panels: Array
    bias: Array
    residual: Array
    out: Array
    rows: int
    depth: int
    columns: int
    activation: int


@jit_inline
def _ceiling(count: int, divisor: int) -> int:
    return (count + divisor - 1) // divisor


def _multiplier(height: int, shorter: Any) -> Any:
    @jit_inline
    def multiply(sums: Array, rows: int, x: Array, panel: Array, depth: int) -> None:
        if rows == height:
            tile = add_product(
                zero_tile(height), x, 0, depth, 1, panel, 0, PANEL_WIDTH, depth, WIDTH
            )
            store_tile(sums, 0, tile)
        else:
            shorter(sums, rows, x, panel, depth)

    return multiply


# A loop for each height, so that a few rows, as in decoding, cost only their share.
_multiply: Any = jit_inline(lambda sums, rows, x, panel, depth: None)
for _height in range(1, HEIGHT + 1):
    _multiply = _multiplier(_height, _multiply)


@jit_inline
def _compute_tile(problem: _Problem, sums: Array, row: int, rows: int, column: int) -> None:
    start, within = row * problem.columns + column, column % PANEL_WIDTH
    for place in range(start, start + rows * problem.columns, problem.columns):
        prefetch(problem.out, place, WIDTH)
        prefetch(problem.residual, place, WIDTH if problem.residual.size else 0)
    panel = problem.panels[(column - within) * problem.depth + within :]
    _multiply(sums, rows, problem.x[row * problem.depth :], panel, problem.depth)
    for index in range(rows):
        place, result = start + index * problem.columns, simd.load(sums, index * WIDTH, WIDTH)
        if problem.bias.size:
            result = result + simd.load(problem.bias, column, WIDTH)
        result = activate(result, problem.activation)
        if problem.residual.size:
            result = result + simd.load(problem.residual, place, WIDTH)
        simd.store(problem.out, place, result)


@jit
def _compute_block(
    ctx: Context, task: int, problem: _Problem, rows_per_task: int, columns_per_task: int
) -> None:
    down = _ceiling(problem.rows, rows_per_task)
    first_row, first_column = task % down * rows_per_task, task // down * columns_per_task
    last_row = min(first_row + rows_per_task, problem.rows)
    tiles = min(columns_per_task, problem.columns - first_column) // WIDTH
    share = _ceiling(HEIGHT * problem.depth, tiles)
    sums = scratch(ctx, TILE_SIZE, np.float32)
    for row in range(first_row, last_row, HEIGHT):
        for tile in range(tiles):
            if row + HEIGHT < last_row:
                following = (row + HEIGHT) * problem.depth + tile * share
                prefetch(problem.x, following, min(share, _MOST_PREFETCHED))
            _compute_tile(
                problem, sums, row, min(last_row - row, HEIGHT), first_column + tile * WIDTH
            )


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
    shape, columns = x.shape, layout[0] * PANEL_WIDTH  # the kernel's own copy
    shape[-1] = columns
    if bias is not None:
        is_vector = bias.shape.size == 1 and bias.data.size == columns
        require(is_vector, "bias must have one value for each column")
    if residual is not None:
        is_alike = residual.shape.size == shape.size
        for axis in range(shape.size):
            is_alike = is_alike and residual.shape[axis] == shape[axis]
        require(is_alike, "residual must have the shape of the result")
    out = output(ctx, 0, shape, np.float32)
    if out.size == 0:
        return
    rows, offsets, addends = (
        out.size // columns,
        or_empty(ctx, bias, np.float32),
        or_empty(ctx, residual, np.float32),
    )
    problem = _Problem(
        x.data,
        panels.data,
        offsets.data,
        addends.data,
        out,
        rows,
        depth,
        columns,
        activation,
    )

    # Equal blocks, and enough of them, so that the threads finish together.
    down = _ceiling(rows, _MOST_ROWS)
    rows_per_task = _ceiling(rows, down * HEIGHT) * HEIGHT
    most_panels = max(_WEIGHT_BYTES_PER_TASK // max(4 * depth * PANEL_WIDTH, 1), 1)
    across = max(_ceiling(layout[0], most_panels), min(_ceiling(_TASKS_WANTED, down), layout[0]))
    columns_per_task = _ceiling(layout[0], across) * PANEL_WIDTH
    tasks = _ceiling(rows, rows_per_task) * _ceiling(columns, columns_per_task)
    parallel_for(ctx, _compute_block, tasks, (problem, rows_per_task, columns_per_task))

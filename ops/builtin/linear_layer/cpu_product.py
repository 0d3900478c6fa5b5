"""The loops of every product with weights.

A task owns some rows and a few panels of columns, and goes down its weights block by block. While
its tiles pass over one block, the next is fetched. A result is written once, after the last block,
with all that is applied to it.
"""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu_activations import activate
from opwright.ops.builtin.linear_layer.cpu_blocks import (
    FEW_ROWS,
    PANEL_WIDTH,
    Block,
    Plan,
    block_after,
    block_of,
    ceiling,
    plan_for_one_thread,
    plan_product,
)
from opwright.ops.builtin.linear_layer.cpu_weights import (
    Weights,
    copy_block,
    fetch_rows,
    round_block,
    start_of,
)
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, require, scratch, simd
from opwright.ops.kernel.integers import as_float32
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.tensors import check_residual, or_empty
from opwright.ops.kernel.tiles import (
    HEIGHT,
    TILE_SIZE,
    WIDTH,
    add_product_of_rows,
    load_tile,
    store_tile,
    zero_tile,
)

# Up to this many rows read the weights where they lie, since a copy would not pay.
_MOST_ROWS_WITHOUT_A_COPY = 48


class Rows(NamedTuple):
    """The left operand."""

    data: Array
    """float32, or int32 that each hold two int16."""
    scales: Array
    """What each row's integer sums are multiplied by. Empty for float32."""


class Epilogue(NamedTuple):
    """The result is `activation(sums * scales + bias) * gate + residual`, less what is empty."""

    scales: Array
    bias: Array
    activation: int
    gate: Array
    residual: Array
    out: Array


class _Problem(NamedTuple):
    x: Rows
    weights: Weights
    epilogue: Epilogue
    plan: Plan


class _Pass(NamedTuple):
    """One block of weights as the tiles read it."""

    panels: Weights
    """From the block's own first element."""
    first_step: int
    steps: int
    """A step is a row of float32 weights, or two of int16."""
    fetched: int
    """How many rows of the following block are already on their way."""


def _adder(height: int, shorter: Any) -> Any:
    @jit_inline
    def add_rows(sums: Array, rows: int, x: Array, x_stride: int, panel: Array, at: _Pass) -> None:
        if rows != height:
            shorter(sums, rows, x, x_stride, panel, at)
            return
        tile = zero_tile(height, x.dtype)
        if at.first_step:
            tile = load_tile(sums, 0, height)
        tile = add_product_of_rows(tile, x, x_stride, panel, at.panels.row_stride, at.steps)
        store_tile(sums, 0, tile)

    return add_rows


# A loop for each height, so that a few rows, as in decoding, cost only their share.
_add_product: Any = jit_inline(lambda sums, rows, x, x_stride, panel, at: None)
for _height in range(1, HEIGHT + 1):
    _add_product = _adder(_height, _add_product)


@jit_inline
def _write_tile(
    problem: _Problem, sums: Array, row: int, rows: int, column: int, count: int
) -> None:
    scales, bias, activation, gate, residual, out = problem.epilogue
    for index in range(rows):
        place = (row + index) * problem.plan.columns + column
        result = as_float32(simd.load(sums, index * WIDTH, WIDTH))
        if scales.size:
            result = result * simd.load_first(scales, column, WIDTH, count)
            result = result * problem.x.scales[row + index]
        if bias.size:
            result = result + simd.load_first(bias, column, WIDTH, count)
        result = activate(result, activation)
        if gate.size:
            result = result * simd.load_first(gate, place, WIDTH, count)
        if residual.size:
            result = result + simd.load_first(residual, place, WIDTH, count)
        simd.store_first(out, place, result, count)


@jit_inline
def _fetch_results(problem: _Problem, row: int, rows: int, column: int) -> None:
    residual, out, columns = problem.epilogue.residual, problem.epilogue.out, problem.plan.columns
    for index in range(HEIGHT):
        place = (row + min(index, rows - 1)) * columns + column
        prefetch(out, place, WIDTH)
        if residual.size:
            prefetch(residual, place, WIDTH)


@jit
def _pass_over_block(
    problem: _Problem, first_row: int, block: Block, following: Block, at: _Pass, sums: Array
) -> None:
    x, plan = problem.x.data, problem.plan
    last_row, x_stride = min(first_row + plan.task_rows, plan.rows), x.size // plan.rows
    tiles = ceiling(min(block.panels * PANEL_WIDTH, plan.columns - block.column), WIDTH)
    share = ceiling(following.depth - at.fetched, ceiling(last_row - first_row, HEIGHT) * tiles)
    fetched, is_last = at.fetched, block.top + block.depth == plan.depth
    # With a single block no sums wait for the next, so every tile uses the same memory.
    place, advance = 0, TILE_SIZE if block.depth < plan.depth else 0
    for row in range(first_row, last_row, HEIGHT):
        rows, start = min(last_row - row, HEIGHT), row * x_stride + at.first_step
        for tile in range(tiles):
            offset = tile * WIDTH
            column = block.column + offset
            fetch_rows(problem.weights, following, fetched, share)
            fetched += share
            if plan.rows > FEW_ROWS:
                if advance:
                    prefetch(sums, place + TILE_SIZE, TILE_SIZE)
                for below in range(HEIGHT + tile, min(2 * HEIGHT, last_row - row), tiles):
                    prefetch(x, start + below * x_stride, at.steps)
            if is_last:
                _fetch_results(problem, row, rows, column)
            panel = at.panels.data[start_of(at.panels, 0, offset) + offset % PANEL_WIDTH :]
            _add_product(sums[place:], rows, x[start:], x_stride, panel, at)
            # The same call twice: with a constant count, the loads and stores need no masks.
            if is_last and column + WIDTH <= plan.columns:
                _write_tile(problem, sums[place:], row, rows, column, WIDTH)
            elif is_last:
                _write_tile(problem, sums[place:], row, rows, column, plan.columns - column)
            place += advance


@jit_inline
def _task_memory(
    ctx: Context, problem: _Problem, block: Block, has_copy: bool
) -> tuple[Array, Array]:
    """For panels and for sums. Two allocations would make malloc return pages after each task."""
    plan, width = problem.plan, block.panels * PANEL_WIDTH
    sums = plan.task_rows * width if block.depth < plan.depth else TILE_SIZE
    memory = scratch(ctx, block.depth * width * has_copy + sums, problem.x.data.dtype)
    return memory[sums:], memory[:sums]


@jit
def _multiply_task(ctx: Context, task: int, problem: _Problem) -> None:
    weights, plan = problem.weights, problem.plan
    first_row, block = task // plan.across * plan.task_rows, block_of(plan, task, 0)
    has_whole_panels = block.column + block.panels * PANEL_WIDTH <= plan.columns
    is_in_panels = weights.row_stride == PANEL_WIDTH and weights.data.itemsize == 4
    is_read_in_place = is_in_panels or (has_whole_panels and plan.rows <= _MOST_ROWS_WITHOUT_A_COPY)
    panels, sums = _task_memory(ctx, problem, block, not is_read_in_place)
    for top in range(0, max(plan.depth, 1), plan.block_depth):
        block = block_of(plan, task, top)
        following = block_after(plan, task, block)
        if is_read_in_place:
            data = weights.data[start_of(weights, top, block.column) :]
            view = Weights(data, weights.row_stride, weights.panel_stride)
            in_place = _Pass(view, top, block.depth, 0)
            _pass_over_block(problem, first_row, block, following, in_place, sums)
        else:
            fetched = copy_block(weights, plan, block, following, panels)
            copy = Weights(panels, int(PANEL_WIDTH), block.depth * PANEL_WIDTH)
            copied = _Pass(copy, top, block.depth, fetched)
            _pass_over_block(problem, first_row, block, following, copied, sums)


@jit
def _round_and_multiply_task(ctx: Context, task: int, problem: _Problem) -> None:
    plan, scales = problem.plan, problem.epilogue.scales
    first_row, block = task // plan.across * plan.task_rows, block_of(plan, task, 0)
    panels, sums = _task_memory(ctx, problem, block, True)
    for top in range(0, plan.depth, plan.block_depth):
        block = block_of(plan, task, top)
        following, steps = block_after(plan, task, block), ceiling(block.depth, 2)
        fetched = round_block(problem.weights, plan.columns, block, following, panels, scales)
        pairs = Weights(panels, int(PANEL_WIDTH), steps * PANEL_WIDTH)
        rounded = _Pass(pairs, top // 2, steps, fetched)
        _pass_over_block(problem, first_row, block, following, rounded, sums)


@jit
def multiply(
    ctx: Context, x: Rows, weights: Weights, epilogue: Epilogue, depth: int, columns: int
) -> None:
    """The operands are both floats, or both pairs of int16. The output must not be empty."""
    plan = plan_product(epilogue.out.size // columns, depth, columns)
    parallel_for(ctx, _multiply_task, plan.tasks, (_Problem(x, weights, epilogue, plan),))


@jit
def multiply_in_task(
    ctx: Context, x: Rows, weights: Weights, epilogue: Epilogue, depth: int, columns: int
) -> None:
    """`multiply` on the calling thread."""
    plan = plan_for_one_thread(epilogue.out.size // columns, depth, columns)
    for task in range(plan.tasks):
        _multiply_task(ctx, task, _Problem(x, weights, epilogue, plan))


@jit
def round_and_multiply(
    ctx: Context, x: Rows, weights: Weights, epilogue: Epilogue, depth: int, columns: int
) -> None:
    """x is pairs of int16, and the weights are floats that the epilogue's scales bring to int16."""
    plan = plan_product(epilogue.out.size // columns, depth, columns)
    parallel_for(ctx, _round_and_multiply_task, plan.tasks, (_Problem(x, weights, epilogue, plan),))


@jit
def checked_bias(ctx: Context, bias: Tensor | None, columns: int) -> Array:
    if bias is not None:
        is_vector = bias.shape.size == 1 and bias.data.size == columns
        require(is_vector, "bias must have one value for each column")
    return or_empty(ctx, bias, np.float32).data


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
    offsets = checked_bias(ctx, bias, columns)
    check_residual(residual, shape)
    out, addends = output(ctx, 0, shape, np.float32), or_empty(ctx, residual, np.float32)
    return Epilogue(out[:0], offsets, activation, out[:0], addends.data, out)


@jit
def with_scales(epilogue: Epilogue, scales: Array) -> Epilogue:
    _, bias, activation, gate, residual, out = epilogue
    return Epilogue(scales, bias, activation, gate, residual, out)


@jit
def between(epilogue: Epilogue, start: int, stop: int) -> Epilogue:
    """For some whole rows, given as elements of the result."""
    scales, bias, activation, gate, residual, out = epilogue
    return Epilogue(
        scales, bias, activation, gate[start:stop], residual[start:stop], out[start:stop]
    )

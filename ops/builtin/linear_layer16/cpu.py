"""The LinearLayer16 kernel: round both operands to int16, and run LinearLayer's loops on pairs.

A pair of int16 takes the place of one float32, so each instruction does twice the work.
Constant weights are rounded once and kept, and others block by block on every run.
"""

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu import Layer, multiply_in_float32, start_layer
from opwright.ops.builtin.linear_layer.cpu_blocks import PANEL_WIDTH, TASK_MULTIPLE, Block, ceiling
from opwright.ops.builtin.linear_layer.cpu_product import (
    Epilogue,
    between,
    multiply,
    multiply_in_task,
    round_and_multiply,
    with_scales,
)
from opwright.ops.builtin.linear_layer.cpu_weights import Weights, round_block
from opwright.ops.builtin.linear_layer16.cpu_rounding import round_rows
from opwright.ops.builtin.linear_layer16.definition import DEEPEST, check_scales
from opwright.ops.kernel import Context, Tensor, jit, parallel_for, scratch
from opwright.ops.kernel.integers import has_pair_products
from opwright.ops.kernel.kept import is_constant, kept
from opwright.ops.kernel.tiles import HEIGHT

jit(check_scales)

# For fewer rows, rounding the weights on every run costs more than it saves.
FEWEST_ROUNDED_ROWS = 12
# From here on, a task rounds some rows and takes them through every panel while they are near.
_MANY_ROWS, _MOST_TASK_ROWS = 256, 64


@jit
def _round_panel(ctx: Context, task: int, pairs: Array, layer: Layer, scales: Array) -> None:
    depth, columns = layer.depth, layer.columns
    index, panel = divmod(task, ceiling(columns, PANEL_WIDTH))
    block, nothing = Block(0, depth, panel * PANEL_WIDTH, 1), Block(0, 0, 0, 0)
    target = pairs[task * ceiling(depth, 2) * PANEL_WIDTH :]
    own_scales = scales[index * columns : (index + 1) * columns]
    round_block(layer.weights[index], columns, block, nothing, target, own_scales)


@jit
def _round_weights(ctx: Context, pairs: Array, layer: Layer, scales: Array) -> None:
    tasks = layer.products * ceiling(layer.columns, PANEL_WIDTH)
    parallel_for(ctx, _round_panel, tasks, (pairs, layer, scales))


@jit
def _product(layer: Layer, scales: Array, pairs: Array, index: int) -> tuple[Weights, Epilogue]:
    """Its kept weights, and its epilogue."""
    columns, steps = layer.columns, ceiling(layer.depth, 2)
    panels = pairs[index * pairs.size // layer.products :]
    epilogue = with_scales(layer.epilogues[index], scales[index * columns : (index + 1) * columns])
    return Weights(panels, int(PANEL_WIDTH), steps * PANEL_WIDTH), epilogue


@jit
def _multiply_own_rows(
    ctx: Context, task: int, x: Array, layer: Layer, scales: Array, pairs: Array, failures: Array
) -> None:
    depth, columns = layer.depth, layer.columns
    rows = x.size // depth
    first = task * ceiling(rows, HEIGHT) // failures.size * HEIGHT
    last = min((task + 1) * ceiling(rows, HEIGHT) // failures.size * HEIGHT, rows)
    rounded, has_succeeded = round_rows(ctx, x[first * depth : last * depth], depth, True)
    failures[task] = not has_succeeded
    for index in range(layer.products if has_succeeded else 0):
        weights, epilogue = _product(layer, scales, pairs, index)
        own = between(epilogue, first * columns, last * columns)
        multiply_in_task(ctx, rounded, weights, own, ceiling(depth, 2), columns)


@jit
def _multiply_rounded(ctx: Context, x: Array, layer: Layer, scales: Array, pairs: Array) -> bool:
    """False if some row cannot be rounded. `pairs` is empty unless the weights are kept."""
    depth, columns = layer.depth, layer.columns
    if pairs.size and x.size >= _MANY_ROWS * depth:
        tasks = ceiling(x.size // depth, _MOST_TASK_ROWS * TASK_MULTIPLE) * TASK_MULTIPLE
        failures = scratch(ctx, tasks, np.bool_)
        parallel_for(ctx, _multiply_own_rows, tasks, (x, layer, scales, pairs, failures))
        return not failures.any()
    rounded, has_succeeded = round_rows(ctx, x, depth, False)
    for index in range(layer.products if has_succeeded else 0):
        weights, epilogue = _product(layer, scales, pairs, index)
        if pairs.size:
            multiply(ctx, rounded, weights, epilogue, ceiling(depth, 2), columns)
        else:
            round_and_multiply(ctx, rounded, layer.weights[index], epilogue, depth, columns)
    return has_succeeded


@jit
def linear_layer16(
    ctx: Context,
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    up: Tensor | None,
    up_bias: Tensor | None,
    activation: int,
) -> None:
    layer = start_layer(ctx, x, weights, bias, residual, up, up_bias, activation)
    depth, columns = layer.depth, layer.columns
    check_scales(scales.shape.size, scales.data.size, columns if up is None else 2 * columns)
    # The positions of the weights, the scales and `up` among the inputs.
    may_keep = is_constant(ctx, 1) and is_constant(ctx, 2) and (up is None or is_constant(ctx, 5))
    is_worth_it = has_pair_products() and (may_keep or x.data.size >= FEWEST_ROUNDED_ROWS * depth)
    if is_worth_it and layer.products and 0 < depth <= DEEPEST:
        pairs = scratch(ctx, 0, np.int32)
        if may_keep:
            size = ceiling(columns, PANEL_WIDTH) * PANEL_WIDTH * ceiling(depth, 2)
            pairs = kept(ctx, layer.products * size, np.int32, _round_weights, (layer, scales.data))
        if _multiply_rounded(ctx, x.data, layer, scales.data, pairs):
            return
    multiply_in_float32(ctx, x.data, layer)

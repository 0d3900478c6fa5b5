"""The LinearLayer16 kernel: round both operands to int16, and run LinearLayer's loops on pairs.

A pair of int16 takes the place of one float32, so each instruction does twice the work.
Constant weights are rounded once and kept, and others block by block on every run.
"""

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu import Layer, multiply_in_float32, start_layer
from opwright.ops.builtin.linear_layer.cpu_blocks import PANEL_WIDTH, Block, ceiling
from opwright.ops.builtin.linear_layer.cpu_product import (
    Rows,
    multiply,
    round_and_multiply,
    with_scales,
)
from opwright.ops.builtin.linear_layer.cpu_weights import Weights, round_block
from opwright.ops.builtin.linear_layer16.cpu_rounding import round_rows
from opwright.ops.builtin.linear_layer16.definition import DEEPEST, check_scales
from opwright.ops.kernel import Context, Tensor, jit, parallel_for
from opwright.ops.kernel.integers import has_pair_products
from opwright.ops.kernel.kept import is_constant, kept

jit(check_scales)

# For fewer rows, rounding the weights on every run costs more than it saves.
FEWEST_ROUNDED_ROWS = 12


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
def _multiply_rounded(ctx: Context, x: Rows, layer: Layer, scales: Array, may_keep: bool) -> None:
    columns, steps = layer.columns, ceiling(layer.depth, 2)
    size, pairs = ceiling(columns, PANEL_WIDTH) * steps * PANEL_WIDTH, x.data[:0]
    if may_keep:
        pairs = kept(ctx, layer.products * size, np.int32, _round_weights, (layer, scales))
    for index in range(layer.products):
        own_scales = scales[index * columns : (index + 1) * columns]
        epilogue = with_scales(layer.epilogues[index], own_scales)
        if pairs.size:
            panels = Weights(pairs[index * size :], int(PANEL_WIDTH), steps * PANEL_WIDTH)
            multiply(ctx, x, panels, epilogue, steps, columns)
        else:
            round_and_multiply(ctx, x, layer.weights[index], epilogue, layer.depth, columns)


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
        rounded, has_succeeded = round_rows(ctx, x.data, depth)
        if has_succeeded:
            _multiply_rounded(ctx, rounded, layer, scales.data, may_keep)
            return
    multiply_in_float32(ctx, x.data, layer)

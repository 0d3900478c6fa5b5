"""The LinearLayer16 kernel: round both operands to int16, and run LinearLayer's loops on pairs.

A pair of int16 takes the place of one float32, so each instruction does twice the work.
"""

from opwright.ops.builtin.linear_layer.cpu import multiply_in_float32, start_layer
from opwright.ops.builtin.linear_layer.cpu_product import round_and_multiply, with_scales
from opwright.ops.builtin.linear_layer16.cpu_rounding import round_rows
from opwright.ops.builtin.linear_layer16.definition import DEEPEST, check_scales
from opwright.ops.kernel import Context, Tensor, jit
from opwright.ops.kernel.integers import has_pair_products

jit(check_scales)

# For fewer rows, rounding the weights costs more than it saves.
FEWEST_ROUNDED_ROWS = 12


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
    is_worth_it = has_pair_products() and x.data.size >= FEWEST_ROUNDED_ROWS * depth
    if is_worth_it and 0 < depth <= DEEPEST:
        rounded, has_succeeded = round_rows(ctx, x.data, depth)
        if has_succeeded:
            for index in range(layer.products):
                own_scales = scales.data[index * columns : (index + 1) * columns]
                epilogue = with_scales(layer.epilogues[index], own_scales)
                round_and_multiply(ctx, rounded, layer.weights[index], epilogue, depth, columns)
            return
    multiply_in_float32(ctx, x.data, layer)

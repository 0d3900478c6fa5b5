"""The LinearLayer kernel. A gated layer is two products, of which the second reads the first."""

from typing import NamedTuple

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu_activations import NO_ACTIVATION
from opwright.ops.builtin.linear_layer.cpu_blocks import PANEL_WIDTH
from opwright.ops.builtin.linear_layer.cpu_product import (
    Epilogue,
    Rows,
    checked_bias,
    multiply,
    start_result,
)
from opwright.ops.builtin.linear_layer.cpu_weights import Weights
from opwright.ops.builtin.linear_layer.definition import check_weights
from opwright.ops.kernel import Context, Tensor, jit, require
from opwright.ops.kernel.broadcast import size_from_end

jit(check_weights)


class Layer(NamedTuple):
    depth: int
    columns: int
    products: int
    """How many of the two there are to compute."""
    weights: tuple[Weights, Weights]
    epilogues: tuple[Epilogue, Epilogue]


@jit
def start_layer(
    ctx: Context,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    up: Tensor | None,
    up_bias: Tensor | None,
    activation: int,
) -> Layer:
    """Check the inputs, and allocate the output."""
    depth, columns = size_from_end(x.shape, 0), size_from_end(weights.shape, 0)
    check_weights(x.shape.size, depth, weights.shape.size, size_from_end(weights.shape, 1))
    whole = start_result(ctx, x, columns, bias, residual, activation)
    first, out = Weights(weights.data, columns, int(PANEL_WIDTH)), whole.out
    if up is None:
        require(up_bias is None, "up_bias needs up")
        return Layer(depth, columns, 1 if out.size else 0, (first, first), (whole, whole))
    is_alike = up.shape.size == 2 and up.shape[0] == depth and up.shape[1] == columns
    require(is_alike, "up must have the shape of the weights")
    offsets, nothing = checked_bias(ctx, up_bias, columns), out[:0]
    epilogues = (
        Epilogue(nothing, whole.bias, activation, nothing, nothing, out),
        Epilogue(nothing, offsets, int(NO_ACTIVATION), out, whole.residual, out),
    )
    second = Weights(up.data, columns, int(PANEL_WIDTH))
    return Layer(depth, columns, 2 if out.size else 0, (first, second), epilogues)


@jit
def multiply_in_float32(ctx: Context, x: Array, layer: Layer) -> None:
    for index in range(layer.products):
        weights, epilogue = layer.weights[index], layer.epilogues[index]
        multiply(ctx, Rows(x, x[:0]), weights, epilogue, layer.depth, layer.columns)


@jit
def linear_layer(
    ctx: Context,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    up: Tensor | None,
    up_bias: Tensor | None,
    activation: int,
) -> None:
    layer = start_layer(ctx, x, weights, bias, residual, up, up_bias, activation)
    multiply_in_float32(ctx, x.data, layer)

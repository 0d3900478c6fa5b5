"""The Linear kernel: LinearLayer's loops, on weights that are stored in panels."""

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear.definition import PANEL_WIDTH, check_panels
from opwright.ops.builtin.linear_layer.cpu_product import Rows, multiply, start_result
from opwright.ops.builtin.linear_layer.cpu_weights import Weights
from opwright.ops.kernel import Context, Tensor, jit
from opwright.ops.kernel.broadcast import size_from_end

jit(check_panels)


@jit
def in_panels(data: Array, depth: int) -> Weights:
    return Weights(data, int(PANEL_WIDTH), depth * PANEL_WIDTH)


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
        rows = Rows(x.data, x.data[:0])
        multiply(ctx, rows, in_panels(panels.data, depth), epilogue, depth, columns)

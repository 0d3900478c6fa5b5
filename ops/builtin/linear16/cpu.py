"""The Linear16 kernel: LinearLayer16's loops, on weights that are stored rounded and in panels."""

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear.cpu import in_panels
from opwright.ops.builtin.linear.definition import PANEL_WIDTH, check_panels
from opwright.ops.builtin.linear16.definition import LOW_UNIT, check_layout
from opwright.ops.builtin.linear_layer.cpu_product import Rows, multiply, start_result, with_scales
from opwright.ops.builtin.linear_layer16.cpu_rounding import as_pairs, round_rows
from opwright.ops.builtin.linear_layer16.definition import DEEPEST
from opwright.ops.kernel import Context, Tensor, jit, parallel_for, scratch
from opwright.ops.kernel.broadcast import size_from_end
from opwright.ops.kernel.integers import has_pair_products

jit(check_layout)

_LOW_UNIT = np.float32(LOW_UNIT)


@jit
def _restore_panel(
    ctx: Context, panel: int, high: Array, low: Array, scales: Array, panels: Array
) -> None:
    size = high.size // scales.size * PANEL_WIDTH
    for start in range(panel * size, (panel + 1) * size, 2 * PANEL_WIDTH):
        for column in range(PANEL_WIDTH):
            scale = scales[panel * PANEL_WIDTH + column]
            for half in range(2):
                source = start + 2 * column + half
                level = np.float32(high[source]) + np.float32(low[source]) * _LOW_UNIT
                panels[start + half * PANEL_WIDTH + column] = level * scale


@jit
def linear16(
    ctx: Context,
    x: Tensor,
    high: Tensor,
    low: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: int,
) -> None:
    depth, layout = size_from_end(x.shape, 0), high.shape
    count, width = size_from_end(layout, 3), size_from_end(layout, 1)
    sizes, columns = (high.data.size, low.data.size), count * width
    check_layout(layout.size, width, size_from_end(layout, 0), sizes, scales.data.size - columns)
    check_panels(x.shape.size, depth, 3, 2 * layout[1], width)
    epilogue = start_result(ctx, x, columns, bias, residual, activation)
    if epilogue.out.size == 0:
        return
    if has_pair_products() and 0 < depth <= DEEPEST:
        rounded, has_succeeded = round_rows(ctx, x.data, depth, False)
        if has_succeeded:
            pairs = in_panels(as_pairs(high.data), depth // 2)
            multiply(ctx, rounded, pairs, with_scales(epilogue, scales.data), depth // 2, columns)
            return
    panels = scratch(ctx, high.data.size, np.float32)
    parallel_for(ctx, _restore_panel, count, (high.data, low.data, scales.data, panels))
    multiply(ctx, Rows(x.data, x.data[:0]), in_panels(panels, depth), epilogue, depth, columns)

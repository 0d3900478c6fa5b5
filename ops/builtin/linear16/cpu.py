"""The Linear16 kernel: round the rows of x to int16, and run Linear's loops on pairs of them.

A pair of int16 takes the place of one float32, so each instruction does twice the work.
"""

import math

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear.cpu import Epilogue, Problem, multiply, start_result
from opwright.ops.builtin.linear.definition import PANEL_WIDTH, check_panels
from opwright.ops.builtin.linear16.definition import (
    DEEPEST,
    LARGEST_ELEMENT,
    LOW_UNIT,
    NORM,
    check_layout,
)
from opwright.ops.kernel import Context, Tensor, jit, parallel_for, scratch, simd
from opwright.ops.kernel.broadcast import size_from_end
from opwright.ops.kernel.integers import has_pair_products, round_to_int16
from opwright.ops.kernel.native import address_of, array_at
from opwright.ops.kernel.simd_math import ZERO, fma, larger, largest, magnitude, total
from opwright.ops.kernel.tiles import WIDTH

jit(check_layout)

_ELEMENTS_PER_TASK = 1 << 14
# Outside these, a row's squares lose their digits or overflow in float32.
_SMALLEST_PEAK, _LARGEST_SQUARES = np.float32(1e-15), np.float32(1e37)
_LOW_UNIT = np.float32(LOW_UNIT)


@jit
def _round_row(x: Array, rounded: Array, start: int, depth: int) -> float:
    """Return the size of one step, or NaN if the row cannot be rounded."""
    squares = peaks = simd.splat(ZERO, WIDTH)
    for offset in range(0, depth, WIDTH):
        values = simd.load_first(x, start + offset, WIDTH, depth - offset)
        squares, peaks = fma(values, values, squares), larger(magnitude(values), peaks)
    sum_of_squares, peak = total(squares), largest(peaks)
    if not sum_of_squares < _LARGEST_SQUARES or ZERO < peak < _SMALLEST_PEAK:
        return math.nan
    step = max(math.sqrt(sum_of_squares) / NORM, peak / LARGEST_ELEMENT)
    inverse = np.float32(1 / step if step else 0)
    for offset in range(0, depth, WIDTH):
        values = simd.load_first(x, start + offset, WIDTH, depth - offset)
        simd.store_first(rounded, start + offset, round_to_int16(values * inverse), depth - offset)
    return float(step)


@jit
def _round_rows(
    ctx: Context, task: int, x: Array, rounded: Array, steps: Array, rows_per_task: int
) -> None:
    depth = x.size // steps.size
    for row in range(task * rows_per_task, min((task + 1) * rows_per_task, steps.size)):
        steps[row] = _round_row(x, rounded, row * depth, depth)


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
def _as_pairs(halves: Array) -> Array:
    return array_at(address_of(halves), halves.size // 2, np.int32)


@jit
def _multiply_in_int16(
    ctx: Context, x: Array, high: Array, scales: Array, rows: int, epilogue: Epilogue
) -> bool:
    """False, with nothing written, if some row holds a NaN, an infinity or extreme values."""
    depth = x.size // rows
    rounded, steps = scratch(ctx, x.size, np.int16), scratch(ctx, rows, np.float32)
    rows_per_task = _ELEMENTS_PER_TASK // max(depth, 1) + 1
    tasks = (rows + rows_per_task - 1) // rows_per_task
    parallel_for(ctx, _round_rows, tasks, (x, rounded, steps, rows_per_task))
    for step in steps:
        if math.isnan(step):
            return False
    pairs = _as_pairs(rounded), _as_pairs(high)
    multiply(ctx, Problem(*pairs, steps, scales, rows, depth // 2, scales.size, epilogue))
    return True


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
    rows, may_round = epilogue.out.size // columns, has_pair_products() and depth <= DEEPEST
    if not (may_round and _multiply_in_int16(ctx, x.data, high.data, scales.data, rows, epilogue)):
        panels, unscaled = scratch(ctx, high.data.size, np.float32), scales.data[:0]
        parallel_for(ctx, _restore_panel, count, (high.data, low.data, scales.data, panels))
        multiply(ctx, Problem(x.data, panels, unscaled, unscaled, rows, depth, columns, epilogue))

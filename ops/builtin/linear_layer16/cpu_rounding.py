"""Rounding the rows of x to int16, each with a scale of its own."""

import math

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu_blocks import ceiling
from opwright.ops.builtin.linear_layer.cpu_product import Rows
from opwright.ops.builtin.linear_layer16.definition import LARGEST_ELEMENT, NORM
from opwright.ops.kernel import Context, jit, parallel_for, scratch, simd
from opwright.ops.kernel.integers import round_to_int16
from opwright.ops.kernel.native import address_of, array_at, jit_inline
from opwright.ops.kernel.simd_math import ONE, ZERO, fma, larger, largest, magnitude, total
from opwright.ops.kernel.tiles import WIDTH

_ELEMENTS_PER_TASK = 1 << 15
# Rows are measured in groups that fit the first cache, so that one's square root and division
# overlap with the reading of the next.
_ELEMENTS_PER_GROUP = 1 << 12
# Outside these, a row's squares lose their digits or overflow in float32.
_SMALLEST_PEAK, LARGEST_SQUARES = np.float32(1e-15), np.float32(1e37)
PER_NORM, PER_PEAK = np.float32(1 / NORM), np.float32(1 / LARGEST_ELEMENT)
_NAN = np.float32(np.nan)


@jit_inline
def scale_of(x: Array, start: int, depth: int) -> np.float32:
    """The size of one step, or NaN if the row cannot be rounded."""
    whole = depth // WIDTH * WIDTH
    values = simd.load_first(x, start + whole, WIDTH, depth - whole)
    squares, peaks = values * values, magnitude(values)
    for index in range(depth // WIDTH):
        values = simd.load(x, start + index * WIDTH, WIDTH)
        squares, peaks = fma(values, values, squares), larger(magnitude(values), peaks)
    sum_of_squares = total(squares)
    if not sum_of_squares < LARGEST_SQUARES:
        return _NAN
    peak = largest(peaks)
    scale = max(np.float32(math.sqrt(sum_of_squares)) * PER_NORM, peak * PER_PEAK)
    return _NAN if ZERO < peak < _SMALLEST_PEAK else np.float32(scale)


@jit_inline
def round_row(x: Array, rounded: Array, row: int, depth: int, scale: np.float32) -> None:
    """A row of odd depth gets a zero at its end."""
    whole, even = depth // WIDTH * WIDTH, depth + depth % 2
    factors = simd.splat(ONE / scale if scale else ZERO, WIDTH)
    for index in range(depth // WIDTH):
        values = simd.load(x, row * depth + index * WIDTH, WIDTH)
        simd.store(rounded, row * even + index * WIDTH, round_to_int16(values, factors))
    if whole < depth:
        values = simd.load_first(x, row * depth + whole, WIDTH, depth - whole)
        simd.store_first(rounded, row * even + whole, round_to_int16(values, factors), even - whole)


@jit
def _round_task(
    ctx: Context, task: int, x: Array, rounded: Array, scales: Array, task_rows: int
) -> None:
    depth, last_row = x.size // scales.size, min((task + 1) * task_rows, scales.size)
    group = ceiling(_ELEMENTS_PER_GROUP, depth)
    for first in range(task * task_rows, last_row, group):
        for row in range(first, min(first + group, last_row)):
            scales[row] = scale_of(x, row * depth, depth)
        for row in range(first, min(first + group, last_row)):
            round_row(x, rounded, row, depth, scales[row])


@jit
def as_pairs(halves: Array) -> Array:
    return array_at(address_of(halves), halves.size // 2, np.int32)


@jit
def round_rows(ctx: Context, x: Array, depth: int, is_in_task: bool) -> tuple[Rows, bool]:
    """With False if some row holds a NaN, an infinity or extreme values. x must not be empty."""
    rows = x.size // depth
    rounded = scratch(ctx, rows * (depth + depth % 2), np.int16)
    scales, task_rows = scratch(ctx, rows, np.float32), ceiling(_ELEMENTS_PER_TASK, depth)
    if is_in_task:
        _round_task(ctx, 0, x, rounded, scales, rows)
    else:
        parallel_for(ctx, _round_task, ceiling(rows, task_rows), (x, rounded, scales, task_rows))
    has_failed = False
    for row in range(rows):
        has_failed |= math.isnan(scales[row])
    return Rows(as_pairs(rounded), scales), not has_failed

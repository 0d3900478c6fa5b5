"""The IntegerLinear kernel: it checks the inputs and lays out the outputs."""

from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.integer_linear.cpu_product import Operands, Results, multiply
from opwright.ops.builtin.integer_linear.cpu_quantizing import Grid, find_grid, grid_of_ranges
from opwright.ops.builtin.integer_linear.definition import (
    PANEL_WIDTH,
    check_grids,
    check_panels,
    check_pieces,
    check_vector,
)
from opwright.ops.builtin.linear_layer.cpu_blocks import ceiling
from opwright.ops.kernel import Context, Tensor, jit, output, scratch
from opwright.ops.kernel.native import address_of
from opwright.ops.kernel.tensors import check_residual, or_empty, product

for _check in (check_grids, check_panels, check_pieces, check_vector):
    jit(_check)


@jit
def _checked(ctx: Context, vector: Tensor | None, columns: int, dtype: Any) -> Array:
    if vector is not None:
        check_vector(vector.shape.size, vector.data.size, columns)
    return or_empty(ctx, vector, dtype).data


@jit
def _number(given: Any) -> np.float32:
    if given is None:
        return np.float32(0)
    return np.float32(given)


@jit
def _signed_zero_points(ctx: Context, given: Array, columns: int) -> Array:
    """The tiles take 128 from unsigned weights, so those always have zero points."""
    offset = 0 if np.iinfo(given.dtype).min else 128
    signed = scratch(ctx, columns if offset else given.size, np.int32)
    for column in range(signed.size):
        signed[column] = (np.int64(given[column]) if given.size else 0) - offset
    return signed


@jit
def _allocate_outputs(ctx: Context, shape: Array, widths: Array) -> Array:
    """Returns `Results.places`. `shape` is that of the whole result, and is overwritten."""
    columns, entry = shape[-1], 0
    places = scratch(ctx, 3 * ceiling(columns, PANEL_WIDTH), np.int64)
    for piece in range(max(widths.size, 1)):
        shape[-1] = width = widths[piece] if widths.size else columns
        address = address_of(output(ctx, piece, shape, np.float32))
        for column in range(0, width, PANEL_WIDTH):
            places[entry], places[entry + 1], places[entry + 2] = address, width, column
            entry += 3
    return places


@jit
def integer_linear(
    ctx: Context,
    x: Tensor,
    panels: Tensor,
    scales: Tensor,
    sums: Tensor,
    zero_points: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    grid: Tensor | None,
    x_scale: Any,
    x_zero: Any,
    y_scale: Any,
    y_zero: Any,
    activation: int,
    widths: Array,
    num_outputs: int,
) -> None:
    columns, known = scales.data.size, or_empty(ctx, grid, np.float32).data
    check_panels(x.shape, panels.shape, columns)
    factors = _checked(ctx, scales, columns, np.float32)
    totals = _checked(ctx, sums, columns, np.int32)
    zeros = _checked(ctx, zero_points, columns, panels.data.dtype)
    offsets = _checked(ctx, bias, columns, np.float32)
    x_parts = int(x_scale is not None) + int(x_zero is not None)
    y_parts = int(y_scale is not None) + int(y_zero is not None)
    check_grids(x_parts, y_parts, grid is not None, known.size)
    check_pieces(widths, columns, num_outputs, residual is not None)
    shape = x.shape  # the kernel's own copy
    rows, depth = product(shape, 0, shape.size - 1), shape[-1]
    shape[-1] = columns
    check_residual(residual, shape)
    needs_range = widths.size == 0 and num_outputs == 2
    results = Results(
        y_parts > 0,
        Grid(_number(y_scale), _number(y_zero)),
        offsets,
        activation,
        or_empty(ctx, residual, np.float32).data,
        _allocate_outputs(ctx, shape, widths),
        needs_range,
    )
    if x_parts:
        x_grid = Grid(_number(x_scale), _number(x_zero))
    else:
        x_grid = Grid(known[0], known[1]) if known.size else find_grid(ctx, x.data)
    signed_zeros = _signed_zero_points(ctx, zeros, columns)
    operands = Operands(x.data, x_grid, rows, depth, panels.data, factors, totals, signed_zeros)
    ranges = multiply(ctx, operands, results)
    if needs_range:
        found = output(ctx, 1, (2,), np.float32)
        found[0], found[1] = grid_of_ranges(ranges)

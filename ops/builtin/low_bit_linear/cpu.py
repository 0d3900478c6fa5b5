"""The LowBitLinear kernel: it checks the inputs, and chooses by the number of rows."""

from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu_blocks import ceiling
from opwright.ops.builtin.low_bit_linear.cpu_few_rows import multiply_few_rows
from opwright.ops.builtin.low_bit_linear.cpu_layer import Layer, Layout, Matrix
from opwright.ops.builtin.low_bit_linear.cpu_many_rows import multiply_many_rows
from opwright.ops.builtin.low_bit_linear.cpu_rows import Input
from opwright.ops.builtin.low_bit_linear.definition import check_input, check_up
from opwright.ops.builtin.low_bit_linear.packing import (
    INT8_ACTIVATIONS,
    LONGEST_SPAN,
    check_format,
    check_sizes,
)
from opwright.ops.builtin.norm.cpu import check_vector  # type: ignore[attr-defined]
from opwright.ops.kernel import Context, Tensor, jit, output
from opwright.ops.kernel.broadcast import size_from_end
from opwright.ops.kernel.native import address_of, array_at
from opwright.ops.kernel.tensors import check_residual

for _check in (check_format, check_sizes, check_input, check_up):
    jit(_check)

# Up to this many rows read the weights where they lie, since unpacking them would not pay.
_FEW_ROWS = 4


@jit
def _size(tensor: Tensor | None) -> int:
    if tensor is None:
        return -1
    return tensor.data.size


@jit
def _data(tensor: Tensor | None, dtype: Any) -> Array:
    """Empty for an absent input."""
    if tensor is None:
        return array_at(0, 0, dtype)
    return tensor.data


@jit
def _matrix(
    layout: Layout,
    weights: Tensor | None,
    scales: Tensor | None,
    zero_points: Tensor | None,
    floats: Tensor | None,
    bias: Tensor | None,
) -> Matrix:
    if weights is not None:
        sizes = _size(weights), _size(scales), _size(zero_points), _size(floats), _size(bias)
        block_size = layout.padded_depth // layout.blocks
        check_sizes(layout.columns, layout.blocks, layout.bits, block_size, sizes)
    packed = _data(weights, np.uint8)
    return Matrix(
        array_at(address_of(packed), packed.size // 4, np.int32),
        _data(scales, np.float32),
        _data(zero_points, np.uint8),
        _data(floats, np.float32),
        _data(bias, np.float32),
    )


@jit
def _layout(depth: int, columns: int, block_size: int, bits: int, is_rounded: bool) -> Layout:
    check_format(depth, columns, bits, block_size)
    blocks, shift = ceiling(depth, block_size), 0
    while 32 << shift < block_size * bits:
        shift += 1
    span = min(block_size, LONGEST_SPAN) if is_rounded else 0
    return Layout(bits, columns, blocks, blocks << shift, shift, span, blocks * block_size)


@jit
def low_bit_linear(
    ctx: Context,
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    float_zero_points: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    norm_scale: Tensor | None,
    up: Tensor | None,
    up_scales: Tensor | None,
    up_zero_points: Tensor | None,
    up_bias: Tensor | None,
    depth: int,
    columns: int,
    block_size: int,
    bits: int,
    accuracy_level: int,
    activation: int,
    epsilon: float,
) -> None:
    has_floats, has_more = _size(float_zero_points) >= 0, max(_size(up_zero_points), _size(up_bias))
    is_rounded = accuracy_level == INT8_ACTIVATIONS and not has_floats
    layout = _layout(depth, columns, block_size, bits, is_rounded)
    check_input(x.shape.size, size_from_end(x.shape, 0), depth)
    check_up(_size(up) >= 0, _size(up_scales) >= 0, has_more >= 0, has_floats)
    if norm_scale is not None:
        check_vector(norm_scale.shape.size, norm_scale.data.size, depth)
    first = _matrix(layout, weights, scales, zero_points, float_zero_points, bias)
    second = _matrix(layout, up, up_scales, up_zero_points, None, up_bias)
    shape = x.shape  # the kernel's own copy
    shape[-1] = columns
    check_residual(residual, shape)
    out, rows = output(ctx, 0, shape, np.float32), x.data.size // depth
    layer = Layer(layout, first, second, activation, _data(residual, np.float32), out, rows)
    given = Input(x.data, depth, _data(norm_scale, np.float32), epsilon)
    if rows > _FEW_ROWS:
        multiply_many_rows(ctx, given, layer)
    elif rows:
        multiply_few_rows(ctx, given, layer)

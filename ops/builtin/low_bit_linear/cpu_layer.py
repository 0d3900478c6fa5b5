"""What both kernels share: the layer's description, unpacking its weights, and writing results."""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu_activations import activate
from opwright.ops.kernel import Context, jit, scratch, simd
from opwright.ops.kernel.integers import as_float32
from opwright.ops.kernel.lanes import shift_right
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import address_of, array_at, jit_inline
from opwright.ops.kernel.simd_math import LANES

_LOW_NIBBLES = 0x0F0F0F0F


class Layout(NamedTuple):
    bits: int
    columns: int
    blocks: int
    """In each column, like `words`."""
    words: int
    block_shift: int
    """A block has 2 to the power of this many words."""
    span: int
    """How many activations are rounded with one scale. 0 if they stay floats."""
    padded_depth: int


class Matrix(NamedTuple):
    """An absent input is empty."""

    words: Array
    """The codes as int32: eight or four in each."""
    scales: Array
    zero_points: Array
    float_zero_points: Array
    bias: Array


class Layer(NamedTuple):
    layout: Layout
    first: Matrix
    up: Matrix
    activation: int
    residual: Array
    out: Array
    rows: int


class ZeroPoints(NamedTuple):
    """Of some columns, as floats. Empty if each is the middle code."""

    values: Array
    stride: int


@jit_inline
def as_words(array: Array) -> Array:
    """The bits of floats."""
    return array_at(address_of(array), array.size, np.int32)


@jit_inline
def after(array: Array, start: int) -> Array:
    """`array[start:]` for elements of four bytes, without the clamping that slows an inner loop."""
    return array_at(address_of(array) + 4 * start, array.size - start, array.dtype)


@jit_inline
def middle_code(bits: int) -> int:
    return 1 << (bits - 1)


@jit_inline
def has_zero_points(matrix: Matrix) -> bool:
    return bool(matrix.zero_points.size + matrix.float_zero_points.size > 0)


@jit_inline
def even_codes(words: Any) -> Any:
    """Of words of 4-bit codes, as bytes."""
    return words & _LOW_NIBBLES


@jit_inline
def odd_codes(words: Any) -> Any:
    return shift_right(words, 4) & _LOW_NIBBLES


@jit_inline
def code_at(words: Any, place: int, bits: int) -> Any:
    """One code of each word, as a float."""
    return as_float32(shift_right(words, place * bits) & ((1 << bits) - 1))


@jit_inline
def excess(zero_points: Any, bits: int) -> Any:
    """Integer sums start from `-middle * sum(x)`. This many times that is still missing."""
    return zero_points * np.float32(1 / middle_code(bits)) - np.float32(1)


@jit
def zero_points_of(
    ctx: Context, matrix: Matrix, layout: Layout, column: int, count: int
) -> ZeroPoints:
    if not matrix.zero_points.size:
        return ZeroPoints(matrix.float_zero_points[column * layout.blocks :], layout.blocks)
    size, in_a_byte = matrix.zero_points.size // layout.columns, 8 // layout.bits
    packed = matrix.zero_points[column * size : (column + count) * size]
    values = scratch(ctx, packed.size * in_a_byte, np.float32)
    if in_a_byte == 1:
        for index in range(packed.size):
            values[index] = packed[index]
    else:
        for index in range(packed.size):
            values[np.uint64(2 * index)] = np.int32(packed[index] & 15)
            values[np.uint64(2 * index + 1)] = np.int32(packed[index] >> 4)
    return ZeroPoints(values, size * in_a_byte)


@jit_inline
def fetch_columns(matrix: Matrix, layout: Layout, column: int, count: int) -> None:
    prefetch(matrix.words, column * layout.words, count * layout.words)
    prefetch(matrix.scales, column * layout.blocks, count * layout.blocks)


@jit_inline
def _with_bias(sums: Any, matrix: Matrix, column: int, count: int) -> Any:
    return sums + simd.load_first(matrix.bias, column, LANES, count) if matrix.bias.size else sums


@jit_inline
def write_results(layer: Layer, row: int, column: int, sums: Any, up_sums: Any) -> None:
    """Of LANES columns, as far as there are any."""
    place, count = row * layer.layout.columns + column, layer.layout.columns - column
    result = activate(_with_bias(sums, layer.first, column, count), layer.activation)
    if layer.up.words.size:
        result = result * _with_bias(up_sums, layer.up, column, count)
    if layer.residual.size:
        result = result + simd.load_first(layer.residual, place, LANES, count)
    if count >= LANES:  # masked stores are slow before AVX-512
        simd.store(layer.out, place, result)
    else:
        simd.store_first(layer.out, place, result, count)

"""A tile of rounded rows times a panel.

Each span's products are summed as integers, and then scaled into floats. For a span of 32 that is
two multiplications after eight dot products.
"""

from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.low_bit_linear.cpu_layer import Layout, after, as_words
from opwright.ops.builtin.low_bit_linear.cpu_panels import Panel
from opwright.ops.builtin.low_bit_linear.cpu_rows import GROUP, Rounded
from opwright.ops.kernel import jit, simd
from opwright.ops.kernel.integers import HAS_BYTE_PRODUCTS, add_byte_products, as_float32
from opwright.ops.kernel.lanes import add_nibble_products, unrolled
from opwright.ops.kernel.native import address_of, array_at, jit_inline
from opwright.ops.kernel.simd_math import LANES, ZERO, fma
from opwright.ops.kernel.tiles import WIDTH

# With 32 registers, a tile's integer sums and its floats both stay in them.
HEIGHT = 6 if simd.VECTOR_REGISTERS == 32 else 4
_VECTORS = 2 * HEIGHT
_STEPS = GROUP // 4


@jit_inline
def tile_size(layout: Layout) -> int:
    """In words, and in whole cache lines."""
    return (
        HEIGHT * (layout.padded_depth // 4 + 2 * (layout.padded_depth // layout.span)) + 15
    ) & -16


@jit_inline
def row_of_tile(tile: Array, layout: Layout, row: int) -> Rounded:
    size, spans = HEIGHT * layout.padded_depth, HEIGHT * (layout.padded_depth // layout.span)
    codes = array_at(address_of(tile) + row * GROUP, size - row * GROUP, np.int8)
    scales = after(tile, size // 4 + row)
    return Rounded(codes, scales, as_words(after(scales, spans)), int(HEIGHT))


@jit_inline
def _nothing(index: int) -> Any:
    return simd.splat(ZERO, LANES)


@jit_inline
def _start(index: int, starts: Array) -> Any:
    return simd.splat(starts[index // 2], LANES)


@jit_inline
def _add_two_steps(index: int, sums: Any, quads: Array, steps: Array, is_nibbles: bool) -> Any:
    row, column = index // 2 * _STEPS, index % 2 * LANES
    first, second = simd.load(steps, column, LANES), simd.load(steps, WIDTH + column, LANES)
    factors = simd.splat(quads[row], LANES), simd.splat(quads[row + 1], LANES)
    if is_nibbles:
        return add_nibble_products(sums[index], first, factors[0], second, factors[1])
    return add_byte_products(add_byte_products(sums[index], first, factors[0]), second, factors[1])


@jit_inline
def _add_scaled(
    index: int, floats: Any, sums: Any, x: Any, panel: Panel, block: int, has_zero_points: bool
) -> Any:
    (scales, starts), row, place = x, index // 2, block * WIDTH + index % 2 * LANES
    products = as_float32(sums[index])
    if has_zero_points:
        start = as_float32(simd.splat(starts[row], LANES))
        products = fma(simd.load(panel.zero_points, place, LANES), start, products)
    return fma(products * scales[row], simd.load(panel.scales, place, LANES), floats[index])


@jit_inline
def _store(index: int, floats: Any, target: Array) -> int:
    simd.store(target, index * LANES, floats[index])
    return 0


@jit_inline
def _multiply(
    x: Rounded, layout: Layout, panel: Panel, target: Array, is_nibbles: bool, has_zero_points: bool
) -> None:
    quads, steps = array_at(address_of(x.codes), x.codes.size // 4, np.int32), as_words(panel.steps)
    floats, scales, starts = unrolled(_nothing, _VECTORS, ()), x.scales, x.starts
    groups, spans = layout.span // GROUP, layout.padded_depth // layout.blocks // layout.span
    for block in range(layout.blocks):
        for _ in range(spans):
            sums = unrolled(_start, _VECTORS, (starts,))
            for _ in range(groups):
                sums = unrolled(_add_two_steps, _VECTORS, (sums, quads, steps, is_nibbles))
                later = after(quads, 2), after(steps, 2 * WIDTH)
                sums = unrolled(_add_two_steps, _VECTORS, (sums, later[0], later[1], is_nibbles))
                quads, steps = after(quads, HEIGHT * _STEPS), after(steps, _STEPS * WIDTH)
            given = floats, sums, (scales, starts), panel, block, has_zero_points
            floats = unrolled(_add_scaled, _VECTORS, given)
            scales, starts = after(scales, HEIGHT), after(starts, HEIGHT)
    unrolled(_store, _VECTORS, (floats, target))


@jit
def multiply_tile(
    x: Rounded, layout: Layout, panel: Panel, target: Array, has_zero_points: bool
) -> None:
    """Write [HEIGHT, WIDTH] sums."""
    is_nibbles = layout.bits == 4 and not HAS_BYTE_PRODUCTS
    if is_nibbles and has_zero_points:
        _multiply(x, layout, panel, target, True, True)
    elif is_nibbles:
        _multiply(x, layout, panel, target, True, False)
    elif has_zero_points:
        _multiply(x, layout, panel, target, False, True)
    else:
        _multiply(x, layout, panel, target, False, False)

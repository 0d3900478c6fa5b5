"""Attention's two products in int16, on pairs of features and on pairs of keys.

Each query, key and value has a scale of its own, so a large one costs the others no digits. A
value's scale is folded into its weights, which are rounded for each query and batch of tiles.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer16.cpu_rounding import (
    LARGEST_SQUARES,
    PER_NORM,
    PER_PEAK,
    as_pairs,
    round_row,
    scale_of,
)
from opwright.ops.kernel import Context, jit, scratch, simd
from opwright.ops.kernel.integers import as_float32, has_pair_products, round_to_pairs
from opwright.ops.kernel.native import address_of, array_at, jit_inline
from opwright.ops.kernel.simd_math import ONE, ZERO, exp, fma, larger, magnitude, square_root
from opwright.ops.kernel.tiles import HEIGHT, TILE_SIZE, WIDTH, add_product, store_tile, zero_tile

# With fewer queries or keys, the rounding costs more than it saves.
_FEWEST_ROWS = 48
# Values stay below 2**13 and a batch's weights add up to less than 2**18, so their sum fits int32.
_COARSER_VALUES, _PER_TOTAL = np.float32(4.001), np.float32(1 / 262_000)
# Below these, a scale's inverse could overflow, and what it stands for is as good as zero.
_SMALLEST_QUERY_SCALE, _SMALLEST_WEIGHT_SCALE = np.float32(1e-18), np.float32(1e-36)


class Rounded(NamedTuple):
    """One head. Its products stay in float32 unless `is_ready[0]`."""

    keys: Array
    """[key, stride / 2]"""
    key_scales: Array
    values: Array
    """[key / 2, stride]"""
    value_scales: Array
    queries: Array
    """[size / 2, WIDTH], of the present block."""
    query_scales: Array
    sums: Array
    """One tile."""
    is_ready: Array
    """For the present block, and for the head."""


@jit_inline
def _round_values(values: Array, stride: int, scales: Array, pairs: Array) -> None:
    ones = simd.splat(ONE, WIDTH)
    for key in range(0, scales.size, 2):
        first = ONE / scales[key] if scales[key] else ZERO
        second = ONE / scales[key + 1] if scales[key + 1] else ZERO
        for column in range(0, stride, WIDTH):
            upper = simd.load(values, key * stride + column, WIDTH) * first
            lower = simd.load(values, (key + 1) * stride + column, WIDTH) * second
            simd.store(pairs, key // 2 * stride + column, round_to_pairs(upper, lower, ones))


@jit
def round_head(ctx: Context, keys: Any, values: Any, queries: int, count: int) -> Rounded:
    """`keys` and `values` are `Packed`, and have `count` rows with their padding."""
    count = count if has_pair_products() and min(queries, count) >= _FEWEST_ROWS else 0
    halves = scratch(ctx, count * keys.stride, np.int16)
    floats = scratch(ctx, WIDTH + 2 * count, np.float32)
    query_words = keys.stride // 2 * WIDTH
    value_words = count // 2 * values.stride + WIDTH  # a tile may reach past the last row's end
    words = scratch(ctx, TILE_SIZE + query_words + value_words + 2, np.int32)
    key_scales, value_scales = floats[WIDTH : WIDTH + count], floats[WIDTH + count :]
    pairs, is_ready = words[TILE_SIZE + query_words :], words[-2:]
    has_failed = count == 0
    for key in range(count):
        key_scales[key] = scale_of(keys.data, key * keys.stride, keys.stride)
        value_scales[key] = (
            scale_of(values.data, key * values.stride, values.stride) * _COARSER_VALUES
        )
        has_failed |= math.isnan(key_scales[key] + value_scales[key])
    for key in range(count):
        round_row(keys.data, halves, key, keys.stride, key_scales[key])
    _round_values(values.data, values.stride, value_scales, pairs)
    is_ready[0] = is_ready[1] = not has_failed
    own = words[TILE_SIZE:]
    return Rounded(as_pairs(halves), key_scales, pairs, value_scales, own, floats, words, is_ready)


@jit_inline
def round_queries(rounded: Rounded, queries: Array, size: int) -> None:
    """From [size, WIDTH]. An odd last feature is paired with itself, and meets a zero."""
    rounded.is_ready[0] = rounded.is_ready[1]
    if not rounded.is_ready[0]:
        return
    squares = peaks = simd.splat(ZERO, WIDTH)
    for feature in range(size):
        vector = simd.load(queries, feature * WIDTH, WIDTH)
        squares, peaks = fma(vector, vector, squares), larger(magnitude(vector), peaks)
    rounded.is_ready[0] = simd.all_lanes(squares < LARGEST_SQUARES)
    scales = larger(square_root(squares) * PER_NORM, peaks * PER_PEAK)
    scales = larger(scales, _SMALLEST_QUERY_SCALE)
    simd.store(rounded.query_scales, 0, scales)
    factors = ONE / scales
    for feature in range(0, size, 2):
        upper = simd.load(queries, feature * WIDTH, WIDTH)
        lower = simd.load(queries, min(feature + 1, size - 1) * WIDTH, WIDTH)
        simd.store(rounded.queries, feature // 2 * WIDTH, round_to_pairs(upper, lower, factors))


@jit_inline
def write_scores(
    rounded: Rounded, key: int, stride: int, size: int, height: int, target: Array, place: int
) -> None:
    """One tile. `stride` is that of the keys in float32."""
    start, steps, sums = key * (stride // 2), (size + 1) // 2, zero_tile(HEIGHT, np.int32)
    sums = add_product(
        sums, rounded.keys, start, stride // 2, 1, rounded.queries, 0, WIDTH, steps, height
    )
    store_tile(rounded.sums, 0, sums)
    query_scales = simd.load(rounded.query_scales, 0, WIDTH)
    for row in range(HEIGHT):
        scores = as_float32(simd.load(rounded.sums, row * WIDTH, WIDTH))
        scale = rounded.key_scales[np.uint64(key + row)]
        simd.store(target, place + row * WIDTH, scores * scale * query_scales)


@jit_inline
def round_weights(rounded: Rounded, logits: Array, tiles: Array, shifts: Any) -> tuple[Any, Any]:
    """Overwrite the logits with pairs of weights. Returns the weights' total, and their scale."""
    totals = scaled_totals = peaks = simd.splat(ZERO, WIDTH)
    for number in range(tiles.size):
        for row in range(HEIGHT):
            place = number * TILE_SIZE + row * WIDTH
            weights = exp(simd.load(logits, place, WIDTH) - shifts)
            scaled = weights * rounded.value_scales[np.uint64(tiles[np.uint64(number)] + row)]
            simd.store(logits, place, scaled)
            totals, scaled_totals = totals + weights, scaled_totals + scaled
            peaks = larger(scaled, peaks)
    scales = larger(larger(scaled_totals * _PER_TOTAL, peaks * PER_PEAK), _SMALLEST_WEIGHT_SCALE)
    pairs, factors = array_at(address_of(logits), logits.size, np.int32), ONE / scales
    for step in range(tiles.size * HEIGHT // 2):
        upper = simd.load(logits, 2 * step * WIDTH, WIDTH)
        lower = simd.load(logits, (2 * step + 1) * WIDTH, WIDTH)
        simd.store(pairs, step * WIDTH, round_to_pairs(upper, lower, factors))
    return totals, scales


@jit_inline
def add_values(
    rounded: Rounded,
    weights: Array,
    tiles: Array,
    layout: tuple[int, int, int],
    factors: Any,
    sums: Array,
) -> None:
    """`layout` is the values' stride and size, and the block's height.

    `factors` are for the sums so far, and for the rounded weights.
    """
    (stride, size, height), (decay, scales) = layout, factors
    pairs, steps = array_at(address_of(weights), weights.size, np.int32), HEIGHT // 2
    for column in range(0, size, HEIGHT):
        tile = zero_tile(HEIGHT, np.int32)
        for number in range(tiles.size):
            start, place = (tiles[np.uint64(number)] >> 1) * stride + column, number * steps * WIDTH
            tile = add_product(
                tile, rounded.values, start, 1, stride, pairs, place, WIDTH, steps, height
            )
        store_tile(rounded.sums, 0, tile)
        for row in range(HEIGHT):
            added = as_float32(simd.load(rounded.sums, row * WIDTH, WIDTH)) * scales
            place = (column + row) * WIDTH
            simd.store(sums, place, fma(simd.load(sums, place, WIDTH), decay, added))

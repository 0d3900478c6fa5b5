"""Unpacking a panel of weights for the kernel for many rows.

A panel is two vectors of columns: neighbours, or the same ones of a gate and of its up.
"""

from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.low_bit_linear.cpu_layer import (
    Layer,
    Layout,
    Matrix,
    after,
    as_words,
    code_at,
    even_codes,
    excess,
    middle_code,
    odd_codes,
    zero_points_of,
)
from opwright.ops.kernel import Context, jit, simd
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import LANES
from opwright.ops.kernel.squares import transpose
from opwright.ops.kernel.tiles import WIDTH


class Panel(NamedTuple):
    """Each part has rows of WIDTH columns."""

    steps: Array
    """A row for each four codes, as bytes; or for each weight, if activations stay floats."""
    scales: Array
    zero_points: Array
    """For rounded activations, their `excess`."""


@jit_inline
def panel_columns(layer: Layer) -> int:
    return LANES if layer.up.words.size else WIDTH


@jit_inline
def panel_size(layout: Layout) -> int:
    return (2 * layout.blocks + layout.padded_depth // (4 if layout.span else 1)) * WIDTH


@jit_inline
def panel_at(memory: Array, layout: Layout, index: int) -> Panel:
    own, size = after(memory, index * panel_size(layout)), layout.blocks * WIDTH
    return Panel(after(own, 2 * size), own, after(own, size))


@jit_inline
def _dequantize(words: Array, layout: Layout, half: Panel, bits: int) -> None:
    for word in range(layout.words):
        block, codes = (word >> layout.block_shift) * WIDTH, simd.load(words, word * LANES, LANES)
        scales = simd.load(half.scales, block, LANES)
        zero_points = simd.load(half.zero_points, block, LANES)
        for code in range(32 // bits):
            weights = (code_at(codes, code, bits) - zero_points) * scales
            simd.store(half.steps, (word * (32 // bits) + code) * WIDTH, weights)


@jit
def _unpack_half(
    ctx: Context, matrix: Matrix, layout: Layout, column: int, half: Panel, words: Array
) -> None:
    count, blocks, steps = min(LANES, layout.columns - column), layout.blocks, as_words(half.steps)
    transpose(half.scales, 0, WIDTH, matrix.scales, column * blocks, blocks, count, LANES, blocks)
    values, stride = zero_points_of(ctx, matrix, layout, column, count)
    if values.size:
        transpose(half.zero_points, 0, WIDTH, values, 0, stride, count, LANES, blocks)
    middle = simd.splat(np.float32(middle_code(layout.bits)), LANES)
    for place in range(0, blocks * WIDTH, WIDTH):
        points = simd.load(half.zero_points, place, LANES) if values.size else middle
        simd.store(half.zero_points, place, excess(points, layout.bits) if layout.span else points)
    is_ready, size = layout.span > 0 and layout.bits == 8, layout.words
    target, target_stride = (steps, int(WIDTH)) if is_ready else (words, int(LANES))
    transpose(target, 0, target_stride, matrix.words, column * size, size, count, LANES, size)
    if not layout.span and layout.bits == 4:
        _dequantize(words, layout, half, 4)
    elif not layout.span:
        _dequantize(words, layout, half, 8)
    elif not is_ready:
        for word in range(size):
            codes = simd.load(words, word * LANES, LANES)
            simd.store(steps, 2 * word * WIDTH, even_codes(codes))
            simd.store(steps, (2 * word + 1) * WIDTH, odd_codes(codes))


@jit_inline
def unpack_panel(ctx: Context, layer: Layer, column: int, panel: Panel, words: Array) -> None:
    """`words` is scratch memory for LANES columns. Columns past the last repeat it."""
    _unpack_half(ctx, layer.first, layer.layout, column, panel, words)
    second = Panel(panel.steps[LANES:], panel.scales[LANES:], panel.zero_points[LANES:])
    if layer.up.words.size:
        _unpack_half(ctx, layer.up, layer.layout, column, second, words)
    else:
        column = min(column + LANES, layer.layout.columns - 1)
        _unpack_half(ctx, layer.first, layer.layout, column, second, words)

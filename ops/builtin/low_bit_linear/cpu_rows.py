"""Making a row of activations ready: the norm, and the rounding to int8."""

import math
from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.low_bit_linear.cpu_layer import Layout, middle_code
from opwright.ops.builtin.low_bit_linear.packing import LARGEST_CODE, SMALLEST_BLOCK, SMALLEST_PEAK
from opwright.ops.kernel import jit, simd
from opwright.ops.kernel.lanes import ROUNDER, lowest_bytes
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import ZERO, fma, larger, largest, magnitude, total

GROUP = SMALLEST_BLOCK


class Input(NamedTuple):
    data: Array
    depth: int
    norm_scale: Array
    epsilon: float


class Rounded(NamedTuple):
    """Where a row goes. Rows may be interleaved, group by group and span by span."""

    codes: Array
    """int8. For 4-bit weights, each eight have the even ones first, as the weights unpack."""
    scales: Array
    starts: Array
    """What each span's integer sums start from: its own sum times minus the middle code."""
    interleaved: int


@jit
def load_row(x: Input, row: int, target: Array) -> None:
    """Normalised, and padded with zeros. `target` holds whole groups."""
    source, depth = x.data[row * x.depth :], x.depth
    whole, squares = depth - depth % GROUP, simd.splat(ZERO, GROUP)
    for start in range(0, whole, GROUP):
        values = simd.load(source, start, GROUP)
        simd.store(target, start, values)
        squares = fma(values, values, squares)
    for start in range(whole, target.size, GROUP):
        values = simd.load_first(source, start, GROUP, depth - start)
        simd.store(target, start, values)
        squares = fma(values, values, squares)
    if x.norm_scale.size:
        inverse = np.float32(1 / math.sqrt(total(squares) / depth + x.epsilon))
        for start in range(0, depth, GROUP):
            scale = simd.load_first(x.norm_scale, start, GROUP, depth - start)
            simd.store(target, start, simd.load(target, start, GROUP) * inverse * scale)


@jit_inline
def _round_spans(row: Array, span: int, bits: int, target: Rounded) -> None:
    for index in range(row.size // span):
        first, peaks, sums = index * span, simd.splat(ZERO, GROUP), simd.splat(ZERO, GROUP)
        for offset in range(0, span, GROUP):
            peaks = larger(magnitude(simd.load(row, first + offset, GROUP)), peaks)
        peak = largest(peaks)
        inverse = ZERO if peak < SMALLEST_PEAK else LARGEST_CODE / peak
        for offset in range(0, span, GROUP):
            shifted = simd.load(row, first + offset, GROUP) * inverse + ROUNDER
            place = (first + offset) * target.interleaved
            simd.store(target.codes, place, lowest_bytes(shifted, bits == 4))
            sums = sums + (shifted - ROUNDER)
        whole, own = total(sums), np.uint64(index * target.interleaved)
        is_finite = whole == whole  # an infinity has become NaN too
        target.scales[own] = peak / LARGEST_CODE if is_finite else whole
        target.starts[own] = np.int32(whole if is_finite else ZERO) * -middle_code(bits)


@jit
def round_row(row: Array, layout: Layout, target: Rounded) -> None:
    if layout.span == 2 * GROUP and layout.bits == 4:  # the usual format, without inner loops
        _round_spans(row, 2 * GROUP, 4, target)
    else:
        _round_spans(row, layout.span, layout.bits, target)

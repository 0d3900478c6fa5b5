"""What the mask and the bias say about each key, for each block of queries.

Heads usually share these inputs, so they are read once here instead of once for each head.
"""

from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_attention.cpu_problem import View
from opwright.ops.builtin.masked_softmax.cpu_masking import Row, read
from opwright.ops.kernel import Context, jit, parallel_for, scratch, simd
from opwright.ops.kernel.simd_math import INFINITY, LANES, ZERO, larger, magnitude
from opwright.ops.kernel.tiles import HEIGHT, WIDTH

ALL_QUERIES = np.uint32(2**WIDTH - 1)
_ELEMENTS_PER_TASK = 1 << 16


class MaskSummary(NamedTuple):
    """Each array has a row of `stride` keys for each plane of its input and each block."""

    stride: int
    masked: Array
    """A bit for each query of the block."""
    bias_peaks: Array
    """The largest bias, or +inf if one is NaN."""
    bias_magnitudes: Array


@jit
def _blocks(view: View) -> int:
    return (view.rows + WIDTH - 1) // WIDTH


@jit
def summary_start(summary: MaskSummary, view: View, batch: int, head: int, block: int) -> int:
    plane = min(batch, view.batches - 1) * view.heads + min(head, view.heads - 1)
    return (plane * _blocks(view) + min(block, _blocks(view) - 1)) * summary.stride


@jit
def _first_row(view: View, index: int) -> tuple[int, int]:
    """Where the block behind one row of the summary starts, and how many queries it has."""
    plane, row = index // _blocks(view), index % _blocks(view) * WIDTH
    start = plane // view.heads * view.batch_stride + plane % view.heads * view.head_stride
    return start + row * view.row_stride, min(view.rows - row, WIDTH)


@jit
def _summarize_mask(summary: MaskSummary, mask: View, invert: bool, keys: int, index: int) -> None:
    start, height = _first_row(mask, index)
    for key in range(0, keys, LANES):
        bits = simd.splat(np.uint32(0), LANES)
        for row in range(height):
            flags = read(
                Row(mask.data, start + row * mask.row_stride, int(mask.columns > 1)),
                key,
                keys - key,
            )
            # Lanes past the last query repeat it.
            bit = np.uint32((ALL_QUERIES << row) & ALL_QUERIES if row == height - 1 else 1 << row)
            bits = simd.select(flags, bits | bit, bits)
        simd.store(summary.masked, index * summary.stride + key, bits ^ (ALL_QUERIES * invert))


@jit
def _summarize_bias(summary: MaskSummary, bias: View, keys: int, index: int) -> None:
    start, height = _first_row(bias, index)
    for key in range(0, keys, LANES):
        peaks, magnitudes = simd.splat(-INFINITY, LANES), simd.splat(ZERO, LANES)
        for row in range(height):
            offsets = read(
                Row(bias.data, start + row * bias.row_stride, int(bias.columns > 1)),
                key,
                keys - key,
            )
            peaks = larger(offsets, peaks)
            magnitudes = magnitudes + magnitude(offsets)
        place = index * summary.stride + key
        simd.store(
            summary.bias_peaks, place, simd.select(magnitudes == magnitudes, peaks, INFINITY)
        )
        simd.store(summary.bias_magnitudes, place, magnitudes)


@jit
def _summarize_blocks(
    ctx: Context,
    task: int,
    share: int,
    summary: MaskSummary,
    mask: View,
    bias: View,
    invert: bool,
    keys: int,
) -> None:
    for index in range(task * share, (task + 1) * share):
        if index * summary.stride < summary.masked.size:
            _summarize_mask(summary, mask, invert, keys, index)
        if index * summary.stride < summary.bias_peaks.size:
            _summarize_bias(summary, bias, keys, index)


@jit
def _summary_rows(view: View) -> int:
    return view.batches * view.heads * _blocks(view) if view.data.size else 0


@jit
def _blank_summary(ctx: Context, mask: View, bias: View, keys: int) -> MaskSummary:
    stride = (keys + HEIGHT + LANES - 1) // LANES * LANES
    return MaskSummary(
        stride,
        scratch(ctx, _summary_rows(mask) * stride, np.uint32),
        scratch(ctx, _summary_rows(bias) * stride, np.float32),
        scratch(ctx, _summary_rows(bias) * stride, np.float32),
    )


@jit
def summarize_masks(ctx: Context, mask: View, bias: View, invert: bool, keys: int) -> MaskSummary:
    summary = _blank_summary(ctx, mask, bias, keys)
    share = _ELEMENTS_PER_TASK // (min(max(mask.rows, bias.rows), WIDTH) * summary.stride) + 1
    tasks = (max(_summary_rows(mask), _summary_rows(bias)) + share - 1) // share
    parallel_for(ctx, _summarize_blocks, tasks, (share, summary, mask, bias, invert, keys))
    return summary


@jit
def _rows_for(view: View, heads: range) -> range:
    first, last = min(heads.start, view.heads - 1), min(heads.stop, view.heads)
    return range(first * _blocks(view), last * _blocks(view) if view.data.size else 0)


@jit
def summarize_heads(
    ctx: Context, mask: View, bias: View, invert: bool, keys: int, heads: range
) -> MaskSummary:
    """Some heads of one sequence, within a task, which cannot start others."""
    summary = _blank_summary(ctx, mask, bias, keys)
    for index in _rows_for(mask, heads):
        _summarize_mask(summary, mask, invert, keys, index)
    for index in _rows_for(bias, heads):
        _summarize_bias(summary, bias, keys, index)
    return summary

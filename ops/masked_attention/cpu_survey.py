"""What the mask and the bias say about each key, for each block of queries.

Heads usually share these inputs, so they are read once here instead of once for each head.
"""

from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.kernel import Context, jit, parallel_for, scratch, simd
from opwright.ops.kernel.simd_math import INFINITY, LANES, ZERO, larger, magnitude
from opwright.ops.kernel.tiles import HEIGHT, WIDTH
from opwright.ops.masked_attention.cpu_problem import View
from opwright.ops.masked_softmax.cpu_masking import Row, read

ALL_QUERIES = np.uint32(2**WIDTH - 1)
_ELEMENTS_PER_TASK = 1 << 16


class Survey(NamedTuple):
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
def survey_start(survey: Survey, view: View, batch: int, head: int, block: int) -> int:
    plane = min(batch, view.batches - 1) * view.heads + min(head, view.heads - 1)
    return (plane * _blocks(view) + min(block, _blocks(view) - 1)) * survey.stride


@jit
def _first_row(view: View, index: int) -> tuple[int, int]:
    """Where the block behind one row of the survey starts, and how many queries it has."""
    plane, row = index // _blocks(view), index % _blocks(view) * WIDTH
    start = plane // view.heads * view.batch_stride + plane % view.heads * view.head_stride
    return start + row * view.row_stride, min(view.rows - row, WIDTH)


@jit
def _survey_mask(survey: Survey, mask: View, invert: bool, keys: int, index: int) -> None:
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
        simd.store(survey.masked, index * survey.stride + key, bits ^ (ALL_QUERIES * invert))


@jit
def _survey_bias(survey: Survey, bias: View, keys: int, index: int) -> None:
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
        place = index * survey.stride + key
        simd.store(survey.bias_peaks, place, simd.select(magnitudes == magnitudes, peaks, INFINITY))
        simd.store(survey.bias_magnitudes, place, magnitudes)


@jit
def _survey_blocks(
    ctx: Context,
    task: int,
    share: int,
    survey: Survey,
    mask: View,
    bias: View,
    invert: bool,
    keys: int,
) -> None:
    for index in range(task * share, (task + 1) * share):
        if index * survey.stride < survey.masked.size:
            _survey_mask(survey, mask, invert, keys, index)
        if index * survey.stride < survey.bias_peaks.size:
            _survey_bias(survey, bias, keys, index)


@jit
def _survey_rows(view: View) -> int:
    return view.batches * view.heads * _blocks(view) if view.data.size else 0


@jit
def _blank_survey(ctx: Context, mask: View, bias: View, keys: int) -> Survey:
    stride = (keys + HEIGHT + LANES - 1) // LANES * LANES
    return Survey(
        stride,
        scratch(ctx, _survey_rows(mask) * stride, np.uint32),
        scratch(ctx, _survey_rows(bias) * stride, np.float32),
        scratch(ctx, _survey_rows(bias) * stride, np.float32),
    )


@jit
def take_survey(ctx: Context, mask: View, bias: View, invert: bool, keys: int) -> Survey:
    survey = _blank_survey(ctx, mask, bias, keys)
    share = _ELEMENTS_PER_TASK // (min(max(mask.rows, bias.rows), WIDTH) * survey.stride) + 1
    tasks = (max(_survey_rows(mask), _survey_rows(bias)) + share - 1) // share
    parallel_for(ctx, _survey_blocks, tasks, (share, survey, mask, bias, invert, keys))
    return survey


@jit
def _rows_for(view: View, heads: range) -> range:
    first, last = min(heads.start, view.heads - 1), min(heads.stop, view.heads)
    return range(first * _blocks(view), last * _blocks(view) if view.data.size else 0)


@jit
def survey_heads(
    ctx: Context, mask: View, bias: View, invert: bool, keys: int, heads: range
) -> Survey:
    """Some heads of one sequence, within a task, which cannot start others."""
    survey = _blank_survey(ctx, mask, bias, keys)
    for index in _rows_for(mask, heads):
        _survey_mask(survey, mask, invert, keys, index)
    for index in _rows_for(bias, heads):
        _survey_bias(survey, bias, keys, index)
    return survey

"""Attention for a few queries, as in decoding, straight from the inputs.

The queries take turns on each run of keys or values, while it is in the nearest cache.
"""

from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_attention.cpu_problem import Problem, View, start_of
from opwright.ops.builtin.masked_softmax.cpu_masking import Row, softmax_row
from opwright.ops.kernel import Context, jit, scratch, simd
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import LANES, ZERO, fma
from opwright.ops.kernel.squares import dot_products

# Enough independent sums to hide the latency of an FMA.
SPAN = 4 * LANES
_VALUES_PER_RUN = 32
# With a plain 0, Numba would compile a second copy of each function that it is passed to.
_FIRST_ROW: Any = np.int64(0)


@jit_inline
def row_of(view: View, start: int, row: int) -> Row:
    return Row(view.data, start + row * view.row_stride, int(view.columns > 1))


@jit_inline
def _score(scores: Array, stride: int, problem: Problem, query_start: int, key_start: int) -> None:
    query, key, keys = problem.query, problem.key, problem.value.rows
    for first in range(0, keys, LANES):
        start, last = key_start + first * key.row_stride, keys - first - 1
        for row in range(scores.size // stride):
            vector = query.data[query_start + row * query.row_stride :]
            products = dot_products(vector, key.columns, key.data, start, key.row_stride, last)
            simd.store(scores, row * stride + first, products)


@jit_inline
def _add_weighted(sums: Any, weights: Array, value: View, start: int, count: int) -> Any:
    for key in range(weights.size):
        row = simd.load_first(value.data, start + key * value.row_stride, SPAN, count)
        sums = fma(row, weights[key], sums)
    return sums


@jit_inline
def add_weighted(sums: Any, weights: Array, value: View, start: int, count: int) -> Any:
    """Add a row of `value` for each weight: `count` columns, or as many as a span holds."""
    if count >= SPAN:  # a constant count, so that the loads are not masked
        return _add_weighted(sums, weights, value, start, SPAN)
    return _add_weighted(sums, weights, value, start, count)


@jit_inline
def _mix(sums: Array, weights: Array, stride: int, value: View, start: int, count: int) -> None:
    """The weighted sums of `count` columns, or of as many as a span holds."""
    for first in range(0, value.rows, _VALUES_PER_RUN):
        stop, place = min(first + _VALUES_PER_RUN, value.rows), start + first * value.row_stride
        for row in range(sums.size // SPAN):
            run = weights[row * stride + first : row * stride + stop]
            old = simd.load(sums, row * SPAN, SPAN) if first else simd.splat(ZERO, SPAN)
            simd.store(sums, row * SPAN, add_weighted(old, run, value, place, count))


@jit
def attend_rows(ctx: Context, problem: Problem, planes: range, first_row: int) -> None:
    """The rows from `first_row` on, of each of these heads."""
    query, key, value, mask, bias, out, masking = problem
    keys, rows = value.rows, out.rows - first_row
    stride = (keys + LANES - 1) // LANES * LANES
    scores, work = scratch(ctx, rows * stride, np.float32), scratch(ctx, keys + LANES, np.float32)
    sums = scratch(ctx, rows * SPAN, np.float32)
    for plane in planes:
        batch, head = plane // out.heads, plane % out.heads
        query_start = start_of(query, out, batch, head) + first_row * query.row_stride
        _score(scores, stride, problem, query_start, start_of(key, out, batch, head))
        mask_start, bias_start = start_of(mask, out, batch, head), start_of(bias, out, batch, head)
        for row in range(rows):
            masks = (
                row_of(mask, mask_start, first_row + row),
                row_of(bias, bias_start, first_row + row),
            )
            place = row * stride
            softmax_row(scores, place, keys, work, masking, Row(scores, place, 1), *masks)
        value_start = start_of(value, out, batch, head)
        out_start = start_of(out, out, batch, head) + first_row * out.row_stride
        for column in range(0, out.columns, SPAN):
            count = out.columns - column
            _mix(sums, scores, stride, value, value_start + column, count)
            for row in range(rows):
                result = simd.load(sums, row * SPAN, SPAN)
                simd.store_first(out.data, out_start + row * out.row_stride + column, result, count)


@jit
def attend_by_rows(ctx: Context, task: int, heads_per_task: int, problem: Problem) -> None:
    stop = min((task + 1) * heads_per_task, problem.out.batches * problem.out.heads)
    attend_rows(ctx, problem, range(task * heads_per_task, stop), _FIRST_ROW)

"""Attention for a few queries, as in decoding: one row at a time, straight from the inputs."""

from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.kernel import Context, jit, scratch, simd
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import LANES, ZERO, fma, total
from opwright.ops.masked_attention.cpu_problem import Problem, View, start_of
from opwright.ops.masked_softmax.cpu_masking import Row, softmax_row

# Enough independent sums to hide the latency of an FMA.
_SPAN = 4 * LANES


@jit_inline
def _dot(query: Array, query_start: int, key: Array, key_start: int, size: int) -> Any:
    sums = simd.splat(ZERO, LANES)
    whole = size - size % LANES
    for column in range(0, whole, LANES):
        left = simd.load(query, query_start + column, LANES)
        sums = fma(left, simd.load(key, key_start + column, LANES), sums)
    if whole < size:
        left = simd.load_first(query, query_start + whole, LANES, size - whole)
        sums = fma(left, simd.load_first(key, key_start + whole, LANES, size - whole), sums)
    return total(sums)


@jit_inline
def _weighted_sum(weights: Array, value: View, start: int, count: int) -> Any:
    sums = simd.splat(ZERO, _SPAN)
    for key in range(weights.size):
        row = simd.load_first(value.data, start + key * value.row_stride, _SPAN, count)
        sums = fma(row, weights[key], sums)
    return sums


@jit_inline
def _row(view: View, out: View, batch: int, head: int, row: int) -> Row:
    start = start_of(view, out, batch, head) + row * view.row_stride
    return Row(view.data, start, int(view.columns > 1))


@jit
def attend_by_rows(ctx: Context, task: int, heads_per_task: int, problem: Problem) -> None:
    query, key, value, mask, bias, out, masking = problem
    keys = value.rows
    scores, weights = scratch(ctx, keys, np.float32), scratch(ctx, keys, np.float32)
    work = scratch(ctx, keys + LANES, np.float32)
    first = task * heads_per_task
    for plane in range(first, min(first + heads_per_task, out.batches * out.heads)):
        batch, head = plane // out.heads, plane % out.heads
        key_start, value_start = start_of(key, out, batch, head), start_of(value, out, batch, head)
        for row in range(out.rows):
            query_start = _row(query, out, batch, head, row).start
            for index in range(keys):
                row_start = key_start + index * key.row_stride
                scores[index] = _dot(query.data, query_start, key.data, row_start, key.columns)
            mask_row, bias_row = (
                _row(mask, out, batch, head, row),
                _row(bias, out, batch, head, row),
            )
            softmax_row(weights, 0, keys, work, masking, Row(scores, 0, 1), mask_row, bias_row)
            out_start = _row(out, out, batch, head, row).start
            for column in range(0, out.columns, _SPAN):
                count = out.columns - column
                if count >= _SPAN:  # a constant count, so that the loads are not masked
                    sums = _weighted_sum(weights, value, value_start + column, _SPAN)
                else:
                    sums = _weighted_sum(weights, value, value_start + column, count)
                simd.store_first(out.data, out_start + column, sums, count)

"""Attention on a packed batch: each sequence is a small problem of its own."""

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_attention.cpu_mask_summary import summarize_heads
from opwright.ops.builtin.masked_attention.cpu_problem import Problem, View
from opwright.ops.builtin.masked_attention.cpu_rows import attend_by_rows
from opwright.ops.builtin.masked_attention.cpu_tiles import attend_by_tiles
from opwright.ops.builtin.masked_attention.packed import check_masking, check_spans
from opwright.ops.kernel import Context, Tensor, jit, parallel_for, scratch

jit(check_masking)
jit(check_spans)

# The heads of one task share a summary of the mask.
_HEADS_PER_TASK = 3


@jit
def _rows(view: View, first: int, count: int) -> View:
    data = view.data[first * view.row_stride :]
    return View(data, 1, view.heads, count, view.columns, 0, view.head_stride, view.row_stride)


@jit
def _window(view: View, batch: int, start: int, queries: int, keys: int) -> View:
    step = int(view.columns > 1)
    data = view.data[batch * view.batch_stride + start * (view.row_stride + step) :]
    rows, columns = min(view.rows, queries), min(view.columns, keys)
    return View(data, 1, view.heads, rows, columns, 0, view.head_stride, view.row_stride)


@jit
def sequence_of(
    whole: Problem, spans: Array, offsets: Array, batch: int, first_query: bool
) -> Problem:
    start, offset = spans[2 * batch], offsets[batch]
    keys = spans[2 * batch + 1] - start
    first, queries = (batch, 1) if first_query else (offset, keys)
    return Problem(
        _rows(whole.query, first, queries),
        _rows(whole.key, offset, keys),
        _rows(whole.value, offset, keys),
        _window(whole.mask, batch, start, queries, keys),
        _window(whole.bias, batch, start, queries, keys),
        _rows(whole.out, first, queries),
        whole.masking,
    )


@jit
def sequence_offsets(ctx: Context, problem: Problem, spans: Tensor, first_query: bool) -> Array:
    """Where each sequence begins among the packed rows."""
    check_spans(spans.data, spans.shape, problem.query.rows, problem.key.rows, first_query)
    heads, mask, bias = problem.out.heads, problem.mask, problem.bias
    check_masking((mask.batches, mask.heads, mask.rows, mask.columns), spans.data, heads)
    check_masking((bias.batches, bias.heads, bias.rows, bias.columns), spans.data, heads)
    offsets, offset = scratch(ctx, spans.shape[0], np.int64), 0
    for batch in range(offsets.size):
        offsets[batch] = offset
        offset += spans.data[2 * batch + 1] - spans.data[2 * batch]
    return offsets


@jit
def _attend_sequence(
    ctx: Context,
    task: int,
    whole: Problem,
    spans: Array,
    offsets: Array,
    first_query: bool,
    may_round: bool | None,
) -> None:
    heads = whole.out.heads
    groups = (heads + _HEADS_PER_TASK - 1) // _HEADS_PER_TASK
    problem = sequence_of(whole, spans, offsets, task // groups, first_query)
    group, keys = task % groups, problem.value.rows
    if problem.out.rows == 1:
        attend_by_rows(ctx, group, _HEADS_PER_TASK, problem)
        return
    ours = range(group * _HEADS_PER_TASK, min((group + 1) * _HEADS_PER_TASK, heads))
    summary = summarize_heads(ctx, problem.mask, problem.bias, problem.masking.invert, keys, ours)
    for head in ours:
        attend_by_tiles(ctx, head, 1, problem, summary, may_round)


@jit
def attend_packed(
    ctx: Context, problem: Problem, spans: Tensor, first_query: bool, may_round: bool | None
) -> None:
    offsets, heads = sequence_offsets(ctx, problem, spans, first_query), problem.out.heads
    tasks = offsets.size * ((heads + _HEADS_PER_TASK - 1) // _HEADS_PER_TASK)
    parallel_for(
        ctx, _attend_sequence, tasks, (problem, spans.data, offsets, first_query, may_round)
    )

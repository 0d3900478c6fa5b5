"""The MaskedAttention kernel: it chooses a method and shares out the work."""

from typing import Any

import numpy as np

from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, require
from opwright.ops.kernel.memory import fill as fill_with
from opwright.ops.kernel.simd_math import ZERO
from opwright.ops.kernel.tensors import or_empty
from opwright.ops.kernel.tiles import WIDTH
from opwright.ops.masked_attention.cpu_packed import attend_packed
from opwright.ops.masked_attention.cpu_problem import Problem, operand_view, scores_shape, view_of
from opwright.ops.masked_attention.cpu_rows import attend_by_rows
from opwright.ops.masked_attention.cpu_survey import take_survey
from opwright.ops.masked_attention.cpu_tiles import attend_by_tiles
from opwright.ops.masked_attention.packed import check_packing
from opwright.ops.masked_softmax.cpu_masking import masking_of

# With fewer queries, a tile's lanes are mostly idle.
_FEWEST_QUERIES_FOR_TILES = WIDTH // 2 + 1
_MULTIPLICATIONS_PER_TASK = 1 << 15
_TASKS_WANTED = 24
# Each share of a head packs its keys and values anew, so it needs this many queries to pay.
_QUERIES_PER_SHARE = 512


@jit
def masked_attention(
    ctx: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: Any,
    fill: Any,
    mask: Tensor | None,
    bias: Tensor | None,
    spans: Tensor | None,
    first_query: int,
    heads: int,
    kv_heads: int,
    merge_heads: int,
    invert: int,
    fills: int,
    zeroes: int,
) -> None:
    masking = masking_of(scale, fill, invert, fills, zeroes)
    flags, offsets = or_empty(ctx, mask, np.bool_), or_empty(ctx, bias, np.float32)
    queries = operand_view(query, heads)
    keys, values = operand_view(key, kv_heads), operand_view(value, kv_heads)
    if spans is None:
        shape = scores_shape(ctx, queries, keys, values, flags.shape, offsets.shape)
    else:
        ranks = (query.shape.size, key.shape.size, value.shape.size)
        check_packing(ranks, (queries.batches, keys.batches, values.batches), merge_heads)
        shape = scores_shape(ctx, queries, keys, values, flags.shape[:0], offsets.shape[:0])
        require(max(flags.shape.size, offsets.shape.size) <= 4, "mask and bias have rank 4 at most")
    head_count, rows = shape[1], shape[2]
    shape[3] = values.columns
    if merge_heads:
        shape[1], shape[2] = rows, head_count * values.columns
        shape = shape[:3]
    out = output(ctx, 0, shape, query.data.dtype)
    if out.size == 0 or values.rows == 0:
        fill_with(out, 0, ZERO, out.size)
        return
    result = view_of(Tensor(out, shape), head_count if merge_heads else 0)
    problem = Problem(
        queries, keys, values, view_of(flags, 0), view_of(offsets, 0), result, masking
    )

    if spans is None:
        _attend(ctx, problem)
    else:
        attend_packed(ctx, problem, spans, first_query != 0)


@jit
def _attend(ctx: Context, problem: Problem) -> None:
    _, keys, values, mask, bias, out, masking = problem
    planes, rows = out.batches * out.heads, out.rows
    if rows < _FEWEST_QUERIES_FOR_TILES:
        cost = rows * (values.rows + 16) * (keys.columns + values.columns)
        planes_per_task = _MULTIPLICATIONS_PER_TASK // cost + 1
        tasks = (planes + planes_per_task - 1) // planes_per_task
        parallel_for(ctx, attend_by_rows, tasks, (planes_per_task, problem))
    else:
        survey = take_survey(ctx, mask, bias, masking.invert, values.rows)
        shares = max(
            min(_TASKS_WANTED // planes, rows // _QUERIES_PER_SHARE), 2 if planes == 1 else 1
        )
        parallel_for(ctx, attend_by_tiles, planes * shares, (shares, problem, survey))

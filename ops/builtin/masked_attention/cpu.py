"""The MaskedAttention kernel: it chooses a method and shares out the work."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.ops.builtin.masked_attention.cpu_mask_summary import summarize_masks
from opwright.ops.builtin.masked_attention.cpu_packed import attend_packed
from opwright.ops.builtin.masked_attention.cpu_problem import Problem, lay_out, problem_of
from opwright.ops.builtin.masked_attention.cpu_rows import attend_by_rows
from opwright.ops.builtin.masked_attention.cpu_tiles import attend_by_tiles
from opwright.ops.builtin.masked_softmax.cpu_masking import masking_of
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for
from opwright.ops.kernel.memory import fill as fill_with
from opwright.ops.kernel.simd_math import ZERO
from opwright.ops.kernel.tensors import or_empty
from opwright.ops.kernel.tiles import WIDTH

# With fewer queries, a tile's lanes are mostly idle.
_FEWEST_QUERIES_FOR_TILES = WIDTH // 2 + 1
_MULTIPLICATIONS_PER_TASK = 1 << 15
_TASKS_WANTED = 24
# Each task packs its head's keys and values again, which is worth it only for this many queries.
_QUERIES_PER_SHARE = 512


def kernel(may_round: bool | None) -> Callable[..., None]:
    """With True, its tiles multiply in 16 bits."""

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
        flags, offsets = or_empty(ctx, mask, np.bool_), or_empty(ctx, bias, np.float32)
        layout = lay_out(
            ctx,
            (query, key, value),
            flags,
            offsets,
            spans is not None,
            heads,
            kv_heads,
            merge_heads,
        )
        out = output(ctx, 0, layout.shape, query.data.dtype)
        if out.size == 0 or layout.value.rows == 0:
            fill_with(out, 0, ZERO, out.size)
            return
        problem = problem_of(layout, out, masking_of(scale, fill, invert, fills, zeroes))
        if spans is None:
            _attend(ctx, problem, may_round)
        else:
            attend_packed(ctx, problem, spans, first_query != 0, may_round)

    return masked_attention


masked_attention = kernel(may_round=None)


@jit
def _attend(ctx: Context, problem: Problem, may_round: bool | None) -> None:
    _, keys, values, mask, bias, out, masking = problem
    planes, rows = out.batches * out.heads, out.rows
    if rows < _FEWEST_QUERIES_FOR_TILES:
        cost = rows * (values.rows + 16) * (keys.columns + values.columns)
        planes_per_task = _MULTIPLICATIONS_PER_TASK // cost + 1
        tasks = (planes + planes_per_task - 1) // planes_per_task
        parallel_for(ctx, attend_by_rows, tasks, (planes_per_task, problem))
    else:
        summary = summarize_masks(ctx, mask, bias, masking.invert, values.rows)
        shares = max(
            min(_TASKS_WANTED // planes, rows // _QUERIES_PER_SHARE), 2 if planes == 1 else 1
        )
        parallel_for(ctx, attend_by_tiles, planes * shares, (shares, problem, summary, may_round))

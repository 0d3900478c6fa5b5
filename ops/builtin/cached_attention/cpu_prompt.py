"""Many new tokens, on MaskedAttention's tiles.

Each plane is packed once, for all the heads and tasks that read it. A block of queries visits only
the tiles that its positions let it see.
"""

from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.cached_attention.cpu_step import (
    Step,
    append,
    band_of,
    past_of,
    place_of,
    present_of,
    turn,
)
from opwright.ops.builtin.masked_attention.cpu_band import keys_seen
from opwright.ops.builtin.masked_attention.cpu_mask_summary import MaskSummary, summarize_masks
from opwright.ops.builtin.masked_attention.cpu_problem import Problem, View
from opwright.ops.builtin.masked_attention.cpu_tiles import (
    Packed,
    begin_block,
    block_at,
    finish_block,
    pack_into,
    packed_in,
    packed_size,
    workspace_for,
)
from opwright.ops.kernel import Context, jit, parallel_for, scratch
from opwright.ops.kernel.memory import copy
from opwright.ops.kernel.tiles import WIDTH


class _Planes(NamedTuple):
    """The keys of plane p are number 2 * p, and its values are the next."""

    memory: Array
    stride: int
    bounds: Array


@jit
def _extend_and_pack(ctx: Context, number: int, step: Step, packed: _Planes) -> None:
    cache, plane = step.values if number % 2 else step.keys, number // 2
    batch, size = plane // cache.new.heads, cache.new.columns
    present, first, length = present_of(cache, plane), step.firsts[batch], step.lengths[batch]
    if not cache.is_in_place:
        copy(present, 0, past_of(cache, plane), 0, first * size)
    append(cache, step.tables, plane, first)
    rows = View(present, 1, 1, length, size, 0, 0, size)
    packed.bounds[number] = pack_into(packed.memory[number * packed.stride :], rows, 0, length)


@jit
def _packed(packed: _Planes, number: int, size: int) -> Packed:
    return packed_in(packed.memory[number * packed.stride :], size, packed.bounds[number])


@jit
def _turn_queries(step: Step, batch: int, heads: range, tokens: range) -> None:
    """They wait in the result's buffer, where each block is read before it is written."""
    query, out, pairs = step.query, step.out, step.keys.turned_pairs
    for token in tokens:
        for head in heads:
            x = query.data[place_of(query, batch, head, token) :]
            turned = out.data[place_of(out, batch, head, token) :]
            turn(turned, x, query.columns, step.tables, pairs, step.firsts[batch] + token)


@jit
def _attend_block(
    ctx: Context, task: int, step: Step, packed: _Planes, summary: MaskSummary
) -> None:
    """One block of tokens, for the heads of one plane. The last blocks cost most, so go first."""
    query, kv_heads, size = step.query, step.keys.new.heads, step.query.columns
    blocks, group = (query.rows + WIDTH - 1) // WIDTH, query.heads // kv_heads
    plane, token = task // blocks, (blocks - 1 - task % blocks) * WIDTH
    batch, height = plane // kv_heads, min(query.rows - token, WIDTH)
    heads = range(plane % kv_heads * group, (plane % kv_heads + 1) * group)
    if step.keys.turned_pairs:
        _turn_queries(step, batch, heads, range(token, token + height))
        query = step.out
    keys, values = _packed(packed, 2 * plane, size), _packed(packed, 2 * plane + 1, size)
    key, value = (
        View(keys.data, 1, 1, step.lengths[batch], size, 0, 0, keys.stride),
        View(values.data, 1, 1, step.lengths[batch], size, 0, 0, values.stride),
    )
    problem = Problem(query, key, value, step.mask, step.bias, step.out, step.masking)
    space, band = workspace_for(ctx, problem), band_of(step, batch, token)
    seen = keys_seen(band, height, value.rows)
    for head in heads:
        block = block_at(problem, summary, batch, head, token)
        tile_counts = begin_block(problem, summary, space, block, keys, seen)
        finish_block(problem, summary, space, block, keys, values, tile_counts, band, None)


@jit
def attend_prompt(ctx: Context, step: Step) -> None:
    query, longest = step.query, 0
    for length in step.lengths:
        longest = max(longest, length)
    planes, stride = query.batches * step.keys.new.heads, packed_size(longest, query.columns)
    memory = scratch(ctx, 2 * planes * stride, np.float32)
    packed = _Planes(memory, stride, scratch(ctx, 2 * planes, np.float32))
    parallel_for(ctx, _extend_and_pack, 2 * planes, (step, packed))
    summary = summarize_masks(ctx, step.mask, step.bias, step.masking.invert, longest)
    blocks = (query.rows + WIDTH - 1) // WIDTH
    parallel_for(ctx, _attend_block, planes * blocks, (step, packed, summary))

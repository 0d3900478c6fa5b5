"""The CachedAttention kernel: it checks the inputs and chooses a method."""

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.cached_attention.checks import (
    check_counts,
    check_masking,
    check_new,
    check_past,
    check_tables,
    check_tokens,
    first_position,
)
from opwright.ops.builtin.cached_attention.cpu_prompt import attend_prompt
from opwright.ops.builtin.cached_attention.cpu_step import Cache, Step, Tables
from opwright.ops.builtin.cached_attention.cpu_tokens import attend_tokens
from opwright.ops.builtin.cached_attention.definition import check_form
from opwright.ops.builtin.masked_attention.cpu_problem import View, view_of
from opwright.ops.builtin.masked_softmax.cpu_masking import masking_of
from opwright.ops.builtin.masked_softmax.definition import ZEROES
from opwright.ops.kernel import Context, Tensor, jit, output, require, scratch
from opwright.ops.kernel.memory import copy
from opwright.ops.kernel.memory import fill as fill_with
from opwright.ops.kernel.native import address_of
from opwright.ops.kernel.simd_math import ZERO
from opwright.ops.kernel.tensors import or_empty
from opwright.ops.kernel.tiles import WIDTH

for _check in (
    *(check_counts, check_form, check_masking, check_new),
    *(check_past, check_tables, check_tokens, first_position),
):
    jit(_check)

# With fewer, a tile's lanes are mostly idle.
_FEWEST_TOKENS_FOR_TILES = WIDTH // 2
_MASKED_ROWS = ZEROES.index("masked_rows")
_NO_WINDOW = 1 << 40


@jit
def _heads_of(tokens: Array, shape: Array, first: int, count: int, size: int) -> View:
    """`count` of the heads that lie side by side, from number `first` on."""
    batch, rows, width = shape[0], shape[1], shape[2]
    return View(tokens[first * size :], batch, count, rows, size, rows * width, size, width)


@jit
def _new_rows(given: Tensor | None, query: Tensor, first: int, count: int, size: int) -> View:
    """The keys or values, which are heads of `query` if they are not given."""
    if given is None:
        return _heads_of(query.data, query.shape, first, count, size)
    check_new(given.shape, query.shape[0], query.shape[1], count * size)
    return _heads_of(given.data, given.shape, 0, count, size)


@jit
def _cache(ctx: Context, index: int, new: View, past: Tensor, rows: int, pairs: int) -> Cache:
    present = output(ctx, index, (new.batches, new.heads, rows, new.columns), np.float32)
    is_in_place = past.data.size > 0 and address_of(present) == address_of(past.data)
    fits = not is_in_place or rows == past.shape[2]
    require(fits, "a cache of {} rows cannot grow to {} in place", past.shape[2], rows)
    plane = rows * new.columns
    view = View(
        present, new.batches, new.heads, rows, new.columns, new.heads * plane, plane, new.columns
    )
    return Cache(new, past.data, past.shape[2], view, is_in_place, pairs)


@jit
def _without_new_tokens(cache: Cache, firsts: Array) -> None:
    size, rows = cache.new.columns, cache.present.rows
    for plane in range(0 if cache.is_in_place else firsts.size * cache.new.heads):
        kept, start = firsts[plane // cache.new.heads] * size, plane * rows * size
        copy(cache.present.data, start, cache.past, plane * cache.past_rows * size, kept)
        fill_with(cache.present.data, start + kept, ZERO, rows * size - kept)


@jit
def cached_attention(
    ctx: Context,
    query: Tensor,
    past_key: Tensor,
    past_value: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    last: Tensor | None,
    total: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    heads: int,
    kv_heads: int,
    scale: float,
    window: int,
    softcap: float,
    interleaved: int,
    fill: float,
    invert: int,
    fills: int,
    zeroes: int,
) -> None:
    is_causal, is_turned = last is not None, cos is not None or sin is not None
    is_placed = total is not None or is_turned or window > 0 or softcap > 0
    check_form(key is not None, value is not None, is_causal, mask is not None, is_placed)
    check_tokens(query.shape, past_key.shape, heads, kv_heads, key is None)
    batch, tokens, past_rows = query.shape[0], query.shape[1], past_key.shape[2]
    size = query.shape[2] // (heads + 2 * kv_heads if key is None else heads)
    new_keys = _new_rows(key, query, heads, kv_heads, size)
    new_values = _new_rows(value, query, heads + kv_heads, kv_heads, size)
    check_past(past_key.shape, batch, kv_heads, past_rows, size)
    check_past(past_value.shape, batch, kv_heads, past_rows, size)

    lasts, totals = or_empty(ctx, last, np.int32).data, or_empty(ctx, total, np.int32).data
    if is_causal:
        check_counts(lasts.size, totals.size, batch)
    keys = int(totals[0]) if is_causal else past_rows + tokens
    firsts, lengths, positions = scratch(ctx, batch, np.int64), scratch(ctx, batch, np.int64), 0
    for entry in range(batch):
        lengths[entry], firsts[entry] = keys, past_rows
        if is_causal:
            lengths[entry] = lasts[entry] + 1
            firsts[entry] = first_position(lengths[entry], keys, tokens, past_rows)
        positions = max(positions, firsts[entry] + tokens)
    cosines, sines, pairs = or_empty(ctx, cos, np.float32), or_empty(ctx, sin, np.float32), 0
    if is_turned:
        check_tables(cosines.shape, sines.shape, size, positions if tokens else 0)
        pairs = cosines.shape[1]
    flags, offsets = or_empty(ctx, mask, np.bool_), or_empty(ctx, bias, np.float32)
    check_masking(flags.shape, (batch, heads, tokens, keys))
    check_masking(offsets.shape, (batch, heads, tokens, keys))

    out, width = output(ctx, 0, (batch, tokens, heads * size), np.float32), heads * size
    zeroes = _MASKED_ROWS if is_causal else zeroes
    step = Step(
        _heads_of(query.data, query.shape, 0, heads, size),
        _cache(ctx, 1, new_keys, past_key, max(keys, past_rows), pairs),
        _cache(ctx, 2, new_values, past_value, max(keys, past_rows), 0),
        view_of(flags, 0),
        view_of(offsets, 0),
        View(out, batch, heads, tokens, size, tokens * width, size, width),
        masking_of(np.float32(scale), np.float32(fill), invert, fills, zeroes),
        Tables(cosines.data, sines.data, interleaved),
        firsts,
        lengths,
        keys,
        is_causal,
        min(window, _NO_WINDOW) if window > 0 else _NO_WINDOW,
        np.float32(softcap),
    )
    if out.size == 0:
        _without_new_tokens(step.keys, firsts)
        _without_new_tokens(step.values, firsts)
    elif tokens < _FEWEST_TOKENS_FOR_TILES:
        attend_tokens(ctx, step)
    else:
        attend_prompt(ctx, step)

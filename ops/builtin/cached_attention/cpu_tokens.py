"""A few new tokens, for which the work is reading the cache.

Each plane's keys are cut into parts, so that few heads still keep every thread busy. A task reads
its part once, for all the queries that share it, and copies it to the new cache while it is near.
The parts' running softmaxes are joined at the end.
"""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.cached_attention.cpu_step import (
    Cache,
    Step,
    append,
    band_of,
    past_of,
    place_of,
    present_of,
    turn,
)
from opwright.ops.builtin.masked_attention.cpu_band import capped, hide_in_row, keys_seen
from opwright.ops.builtin.masked_attention.cpu_problem import View
from opwright.ops.builtin.masked_attention.cpu_rows import SPAN, add_weighted, row_of
from opwright.ops.builtin.masked_attention.cpu_tiles import round_up
from opwright.ops.builtin.masked_softmax.cpu_masking import gives_zeros, logits_of, read
from opwright.ops.kernel import Context, jit, parallel_for, scratch, simd
from opwright.ops.kernel.memory import copy_streaming, fill, prefetch
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import INFINITY, LANES, ZERO, exp, fma, larger, largest, total
from opwright.ops.kernel.squares import dot_products

# The keys between two updates of the running softmax. The next run is fetched meanwhile.
_KEYS_PER_RUN = 64
# Work is counted in elements of the cache, each as often as it is read or written.
_LEAST_WORK_TO_SHARE = 24 << 10
_WORK_PER_TASK = 48 << 10
_MOST_TASKS = 64
# Using an element for this many queries takes about as long as fetching it.
_QUERIES_PER_FETCH = 8


class _Parts(NamedTuple):
    """A row is a query head of a token. A task's rows are those that share its plane."""

    per_plane: int
    rows: int
    stride: int
    """A head's size in whole spans."""
    queries: Array
    """[plane, row, stride], turned."""
    states: Array
    """[task, row], each as `_state_of` lays it out."""


class _State(NamedTuple):
    """One row's running softmax."""

    peak: Array
    """In every lane."""
    totals: Array
    """Of the weights, by lane."""
    weights: Array
    """For the present run of keys."""
    sums: Array


@jit_inline
def _state_size(stride: int) -> int:
    return 2 * LANES + _KEYS_PER_RUN + stride


@jit_inline
def _state_of(parts: _Parts, task: int, row: int) -> _State:
    memory = parts.states[(task * parts.rows + row) * _state_size(parts.stride) :]
    weights = memory[2 * LANES :]
    return _State(memory, memory[LANES:], weights, weights[_KEYS_PER_RUN:])


@jit_inline
def _logits(step: Step, scores: Any, query: tuple[int, int, int], key: int, count: int) -> Any:
    (batch, head, token), mask, bias = query, step.mask, step.bias
    scores = scores * step.masking.scale
    if step.softcap > ZERO:
        scores = capped(scores, step.softcap)
    offsets = simd.splat(ZERO, LANES)
    if bias.data.size:
        offsets = read(row_of(bias, place_of(bias, batch, head, 0), token), key, count)
    if mask.data.size:
        flags = read(row_of(mask, place_of(mask, batch, head, 0), token), key, count)
        scores = logits_of(step.masking, scores, flags ^ step.masking.invert, offsets)
    else:
        scores = scores + offsets
    return hide_in_row(band_of(step, batch, 0), scores, token, key, count)


@jit_inline
def _unless_nan(factors: Any) -> Any:
    """A NaN weight shows in the totals alone, so that NaN in the sums means NaN in the values."""
    return larger(factors, ZERO)


@jit_inline
def _weigh(state: _State, count: int, stride: int) -> None:
    """Turn a run's logits into weights, and bring what came before to the same peak."""
    peaks = old_peak = simd.load(state.peak, 0, LANES)
    for key in range(0, count, LANES):
        peaks = larger(simd.load(state.weights, key, LANES), peaks)
    peak = largest(peaks)
    shift = ZERO if peak == -INFINITY else peak
    decay = exp(old_peak - shift)
    totals = simd.load(state.totals, 0, LANES) * decay
    for key in range(0, count, LANES):
        weights = exp(simd.load(state.weights, key, LANES) - shift)
        simd.store(state.weights, key, _unless_nan(weights))
        totals = totals + weights
    simd.store(state.peak, 0, simd.splat(peak, LANES))
    simd.store(state.totals, 0, totals)
    decay = _unless_nan(decay)
    for column in range(0, stride, LANES):
        simd.store(state.sums, column, simd.load(state.sums, column, LANES) * decay)


@jit_inline
def _attend_run(
    step: Step, parts: _Parts, task: int, keys: Array, values: Array, run: range, ahead: int
) -> None:
    """`keys` and `values` are a plane's. `ahead` rows after the run are to be fetched."""
    plane, size, kv_heads = task // parts.per_plane, step.query.columns, step.keys.new.heads
    group, batch = step.query.heads // kv_heads, plane // kv_heads
    # A little is fetched before each bit of arithmetic, so that neither waits for the other.
    turns = (run.stop - run.start + LANES - 1) // LANES * parts.rows
    share = round_up(min((ahead * size + turns - 1) // turns, 2 * LANES * size), 16)
    fetched = run.stop * size
    for key in range(run.start, run.stop, LANES):
        for token in range(step.query.rows):
            for member in range(group):
                prefetch(keys, fetched, share)
                fetched += share
                row, count = token * group + member, run.stop - key
                vector = parts.queries[(plane * parts.rows + row) * parts.stride :]
                scores = dot_products(vector, size, keys, key * size, size, count - 1)
                query = batch, plane % kv_heads * group + member, token
                logits = _logits(step, scores, query, key, count)
                simd.store(_state_of(parts, task, row).weights, key - run.start, logits)
    for row in range(parts.rows):
        _weigh(_state_of(parts, task, row), run.stop - run.start, parts.stride)
    value, fetched = View(values, 1, 1, run.stop, size, 0, 0, size), run.stop * size
    for key in range(run.start, run.stop, LANES):
        for row in range(parts.rows):
            prefetch(values, fetched, share)
            fetched += share
            state = _state_of(parts, task, row)
            weights = state.weights[key - run.start : min(key + LANES, run.stop) - run.start]
            for column in range(0, size, SPAN):
                sums = simd.load(state.sums, column, SPAN)
                sums = add_weighted(sums, weights, value, key * size + column, size - column)
                simd.store(state.sums, column, sums)


@jit
def _keep(cache: Cache, plane: int, first: int, stop: int) -> None:
    """Copy old rows past the caches: a whole model runs before they are read again."""
    if not cache.is_in_place and first < stop:
        start, count = first * cache.new.columns, (stop - first) * cache.new.columns
        copy_streaming(present_of(cache, plane), start, past_of(cache, plane), start, count)


@jit_inline
def _share_of(first: int, stop: int, part: int, parts: int) -> tuple[int, int]:
    each = round_up((stop - first + parts - 1) // parts, LANES)
    return min(first + part * each, stop), min(first + (part + 1) * each, stop)


@jit
def _attend_part(ctx: Context, task: int, step: Step, parts: _Parts) -> None:
    plane, part = task // parts.per_plane, task % parts.per_plane
    batch = plane // step.keys.new.heads
    first_new = step.firsts[batch]
    seen = keys_seen(band_of(step, batch, 0), step.query.rows, step.lengths[batch])
    key, stop = _share_of(seen.start, seen.stop, part, parts.per_plane)
    size = step.query.columns
    first_run = max(min(stop, first_new, key + _KEYS_PER_RUN) - key, 0) * size
    prefetch(past_of(step.keys, plane), key * size, first_run)
    prefetch(past_of(step.values, plane), key * size, first_run)
    for row in range(parts.rows):
        state = _state_of(parts, task, row)
        simd.store(state.peak, 0, simd.splat(-INFINITY, LANES))
        simd.store(state.totals, 0, simd.splat(ZERO, LANES))
        fill(state.sums, 0, ZERO, parts.stride)
    while key < stop:
        is_old = key < first_new
        keys = past_of(step.keys, plane) if is_old else present_of(step.keys, plane)
        values = past_of(step.values, plane) if is_old else present_of(step.values, plane)
        end = min(stop, first_new) if is_old else stop
        run_stop = min(key + _KEYS_PER_RUN, end)
        ahead = min(end - run_stop, _KEYS_PER_RUN)
        _attend_run(step, parts, task, keys, values, range(key, run_stop), ahead)
        if is_old:
            _keep(step.keys, plane, key, run_stop)
            _keep(step.values, plane, key, run_stop)
        key = run_stop
    if not (step.keys.is_in_place and step.values.is_in_place):
        before_window = _share_of(0, min(seen.start, first_new), part, parts.per_plane)
        _keep(step.keys, plane, *before_window)
        _keep(step.values, plane, *before_window)
        simd.fence()


@jit_inline
def _join(step: Step, parts: _Parts, plane: int, row: int, out: Array) -> None:
    tasks, peak = range(plane * parts.per_plane, (plane + 1) * parts.per_plane), -INFINITY
    for task in tasks:
        peak = max(peak, _state_of(parts, task, row).peak[0])
    shift, totals = ZERO if peak == -INFINITY else peak, simd.splat(ZERO, LANES)
    for task in tasks:
        state = _state_of(parts, task, row)
        decay = exp(simd.load(state.peak, 0, LANES) - shift)
        simd.store(state.peak, 0, _unless_nan(decay))
        totals = fma(simd.load(state.totals, 0, LANES), decay, totals)
    weight_total, size = total(totals), step.query.columns
    is_zeroed = gives_zeros(step.masking, weight_total)
    for column in range(0, size, LANES):
        sums = simd.splat(ZERO, LANES)
        for task in tasks:
            state = _state_of(parts, task, row)
            sums = fma(simd.load(state.sums, column, LANES), simd.load(state.peak, 0, LANES), sums)
        result = sums * ZERO if is_zeroed else sums / weight_total
        simd.store_first(out, column, result, size - column)


@jit_inline
def _work_per_plane(step: Step, rows: int) -> int:
    longest = 0
    for length in step.lengths:
        longest = max(longest, length)
    passes = min(longest, step.window) * (1 + rows // _QUERIES_PER_FETCH)
    return 2 * step.query.columns * (passes + (0 if step.keys.is_in_place else longest))


@jit
def attend_tokens(ctx: Context, step: Step) -> None:
    query, out, kv_heads = step.query, step.out, step.keys.new.heads
    planes, group, size = query.batches * kv_heads, query.heads // kv_heads, query.columns
    rows, stride = query.rows * group, round_up(size, SPAN)
    work = _work_per_plane(step, rows)
    is_shared = planes * work >= _LEAST_WORK_TO_SHARE
    count = min(work // _WORK_PER_TASK, _MOST_TASKS // planes) + 1
    if is_shared and planes * count % 2:
        count += 1
    tasks = planes * count
    queries = scratch(ctx, planes * rows * stride, np.float32)
    states = scratch(ctx, tasks * rows * _state_size(stride), np.float32)
    parts, pairs = _Parts(count, rows, stride, queries, states), step.keys.turned_pairs
    for plane in range(planes):
        batch, first_head = plane // kv_heads, plane % kv_heads * group
        first = step.firsts[batch]
        append(step.keys, step.tables, plane, first)
        append(step.values, step.tables, plane, first)
        for row in range(rows):
            x = query.data[place_of(query, batch, first_head + row % group, row // group) :]
            turned = queries[(plane * rows + row) * stride :]
            turn(turned, x, size, step.tables, pairs, first + row // group)
    if is_shared:
        parallel_for(ctx, _attend_part, tasks, (step, parts))
    else:
        for task in range(tasks):
            _attend_part(ctx, task, step, parts)
    for plane in range(planes):
        for row in range(rows):
            head = plane % kv_heads * group + row % group
            start = place_of(out, plane // kv_heads, head, row // group)
            _join(step, parts, plane, row, out.data[start:])

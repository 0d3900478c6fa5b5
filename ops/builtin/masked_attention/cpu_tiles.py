"""Attention in tiles, for a block of queries at a time, with a running softmax.

Each SIMD lane is one query. So the softmax needs no sums across lanes, and keys and values are
only ever broadcast, which suits any head size. A tile is HEIGHT keys by WIDTH queries.

A tile is skipped only where that provably changes nothing. Tiles whose logits are all very low
are put off. Afterwards they are dropped if the highest logit that they could hold is so far below
every query's peak that its weight is zero. A NaN or an infinity that the result would have picked
up from such a tile spoils that bound, and the tile is computed.
"""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_attention.cpu_band import Band, cap_tile, hide_in_tile
from opwright.ops.builtin.masked_attention.cpu_mask_summary import (
    ALL_QUERIES,
    MaskSummary,
    summary_start,
)
from opwright.ops.builtin.masked_attention.cpu_problem import Problem, View, start_of
from opwright.ops.builtin.masked_attention.cpu_rounded import (
    Rounded,
    add_values,
    round_head,
    round_queries,
    round_weights,
    write_scores,
)
from opwright.ops.builtin.masked_attention.cpu_rows import attend_rows
from opwright.ops.builtin.masked_softmax.cpu_masking import gives_zeros, logits_of
from opwright.ops.kernel import Context, jit, scratch, simd
from opwright.ops.kernel.memory import fill, prefetch
from opwright.ops.kernel.native import address_of, jit_inline
from opwright.ops.kernel.simd_math import (
    EXP_UNDERFLOW,
    INFINITY,
    ONE,
    ZERO,
    exp,
    fma,
    larger,
    largest,
    magnitude,
)
from opwright.ops.kernel.squares import transpose
from opwright.ops.kernel.tensors import if_any_given
from opwright.ops.kernel.tiles import (
    HEIGHT,
    TILE_SIZE,
    WIDTH,
    add_product,
    load_scaled_tile,
    store_tile,
    zero_tile,
)

# The keys whose weights stay in the nearest cache between the two products.
_TILES_PER_BATCH = 128 // HEIGHT
# One query on its own costs about as much as this many lanes of a tile.
_LANES_PER_ROW = 5
_VERY_LOW = np.float32(-1000)
_ROUNDING_MARGIN = np.float32(1.01)


class Packed(NamedTuple):
    """One head's keys or values, as float32 rows that are padded with zeros."""

    data: Array
    stride: int
    zero_sums: Array
    """The sum of each column times zero, which is NaN if the column is not all finite."""
    bound: np.float32
    """The largest magnitude, or +inf if any is NaN."""


class _Workspace(NamedTuple):
    queries: Array
    """[size, WIDTH], scaled."""
    weights: Array
    """[keys of a batch, WIDTH]"""
    offsets: Array
    """[HEIGHT, WIDTH] of the bias."""
    sums: Array
    """[value size, WIDTH]"""
    order: Array
    """The first key of each tile: those to compute from the front, those put off from the back."""
    ceilings: Array


class _Block(NamedTuple):
    """Where a block of queries lies in the tensors and in the summary."""

    query_start: int
    out_start: int
    height: int
    bias_start: int
    masked_start: int
    summary_start: int


@jit
def round_up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@jit_inline
def _pack_columns(packed: Array, stride: int, view: View, start: int, rows: int, count: int) -> Any:
    """Returns each column's largest magnitude, and its sum times zero."""
    peaks = zero_sums = simd.splat(ZERO, WIDTH)
    for row in range(rows):
        vector = simd.load_first(view.data, start + row * view.row_stride, WIDTH, count)
        simd.store(packed, row * stride, vector)
        peaks, zero_sums = larger(magnitude(vector), peaks), zero_sums + vector * ZERO
    return peaks, zero_sums


@jit
def packed_size(rows: int, columns: int) -> int:
    # A tile of columns may reach past the end of the last row. The sums take one more row.
    return (round_up(rows, HEIGHT) + 1) * round_up(columns, WIDTH) + WIDTH


@jit
def packed_in(memory: Array, columns: int, bound: np.float32) -> Packed:
    stride = round_up(columns, WIDTH)
    return Packed(memory[stride:], stride, memory[:stride], bound)


@jit
def pack_into(memory: Array, view: View, start: int, rows: int) -> np.float32:
    """Fill the first `packed_size` elements of `memory`, and return the bound."""
    data, stride, zero_sums, bound = packed_in(memory, view.columns, ZERO)
    for column in range(0, stride, WIDTH):
        target, count = data[column:], view.columns - column
        if count >= WIDTH:  # a constant count, so that the loads are not masked
            peaks, sums = _pack_columns(target, stride, view, start + column, rows, WIDTH)
        else:
            peaks, sums = _pack_columns(target, stride, view, start + column, rows, count)
        simd.store(zero_sums, column, sums)
        bound = max(bound, largest(simd.select(sums == ZERO, peaks, INFINITY)))
    fill(data, rows * stride, ZERO, packed_size(rows, view.columns) - (rows + 1) * stride)
    return bound


@jit
def _pack(ctx: Context, view: View, start: int, rows: int) -> Packed:
    memory = scratch(ctx, packed_size(rows, view.columns), np.float32)
    return packed_in(memory, view.columns, pack_into(memory, view, start, rows))


@jit_inline
def _load_queries(problem: Problem, queries: Array, start: int, height: int) -> Any:
    """Returns the largest sum of one query's magnitudes, or +inf if one is NaN."""
    query = problem.query
    transpose(queries, 0, WIDTH, query.data, start, query.row_stride, height, WIDTH, query.columns)
    norms = simd.splat(ZERO, WIDTH)
    for place in range(0, query.columns * WIDTH, WIDTH):
        vector = simd.load(queries, place, WIDTH) * problem.masking.scale
        simd.store(queries, place, vector)
        norms = norms + magnitude(vector)
    return largest(simd.select(norms == norms, norms, INFINITY))


@jit_inline
def _order_tiles(
    problem: Problem,
    summary: MaskSummary,
    space: _Workspace,
    block: _Block,
    score_bound: Any,
    seen: range,
) -> tuple[int, int]:
    """Fill in `order` and `ceilings`. Returns how many tiles are not put off, and all of them."""
    keys, masking = problem.value.rows, problem.masking
    first_key = seen.start // HEIGHT * HEIGHT
    count = max(seen.stop - first_key + HEIGHT - 1, 0) // HEIGHT
    front, back = 0, count - 1
    bounds = simd.splat(score_bound, HEIGHT)
    for key in range(first_key, seen.stop, HEIGHT):
        offsets = simd.splat(ZERO, HEIGHT)
        if summary.bias_peaks.size:
            offsets = simd.load(summary.bias_peaks, block.summary_start + key, HEIGHT)
        ceilings = bounds + offsets
        if summary.masked.size:
            bits = simd.load(summary.masked, block.masked_start + key, HEIGHT)
            if_masked = logits_of(masking, bounds, bits != 0, offsets)
            is_highest = (bits == ALL_QUERIES) | (if_masked > ceilings) | (if_masked != if_masked)
            ceilings = simd.select(is_highest, if_masked, ceilings)
        ceilings = simd.select(simd.first_lanes(keys - key, HEIGHT), ceilings, -INFINITY)
        if simd.all_lanes(ceilings < _VERY_LOW):
            space.order[back], space.ceilings[back] = key, largest(ceilings)
            back -= 1
        else:
            space.order[front] = key
            front += 1
    return front, count


@jit_inline
def _apply_masking(
    problem: Problem, summary: MaskSummary, space: _Workspace, block: _Block, key: int, place: int
) -> None:
    """Turn the scores of the tile at `place` into logits."""
    bias, count = problem.bias, min(problem.value.rows - key, HEIGHT)
    has_bias = summary.bias_magnitudes.size and simd.any_lane(
        simd.load(summary.bias_magnitudes, block.summary_start + key, HEIGHT) != ZERO
    )
    has_mask = summary.masked.size and simd.any_lane(
        simd.load(summary.masked, block.masked_start + key, HEIGHT) != 0
    )
    step = int(bias.columns > 1)
    if has_bias and bias.rows > 1:
        start, columns = block.bias_start + key * step, count if step else 1
        transpose(
            space.offsets, 0, WIDTH, bias.data, start, bias.row_stride, block.height, WIDTH, columns
        )
    for row in range(count if has_bias or has_mask else 0):
        offsets = simd.splat(ZERO, WIDTH)
        if has_bias and bias.rows > 1:
            offsets = simd.load(space.offsets, row * step * WIDTH, WIDTH)
        elif has_bias:
            offsets = simd.splat(bias.data[block.bias_start + (key + row) * step], WIDTH)
        bits = summary.masked[block.masked_start + key + row] if has_mask else np.uint32(0)
        scores = simd.load(space.weights, place + row * WIDTH, WIDTH)
        logits = logits_of(problem.masking, scores, simd.mask_from_bits(bits, WIDTH), offsets)
        simd.store(space.weights, place + row * WIDTH, logits)
    for row in range(count, HEIGHT):
        simd.store(space.weights, place + row * WIDTH, simd.splat(-INFINITY, WIDTH))


@jit_inline
def _prefetch_rows(problem: Problem, block: _Block, first: int, count: int) -> None:
    """Fetch rows of the next block's queries and of this one's result behind the arithmetic."""
    query, out = problem.query, problem.out
    for row in range(first, min(first + count, WIDTH)):
        prefetch(query.data, block.query_start + (WIDTH + row) * query.row_stride, query.columns)
        prefetch(out.data, block.out_start + row * out.row_stride, out.columns)


@jit_inline
def _write_scores(
    space: _Workspace, keys: Packed, key: int, size: int, height: int, place: int
) -> None:
    start, scores = key * keys.stride, zero_tile(HEIGHT, np.float32)
    scores = add_product(
        scores, keys.data, start, keys.stride, 1, space.queries, 0, WIDTH, size, height
    )
    store_tile(space.weights, place, scores)


@jit_inline
def _attend_batch(
    problem: Problem,
    summary: MaskSummary,
    space: _Workspace,
    block: _Block,
    keys: Packed,
    values: Packed,
    tiles: Array,
    old_peaks: Any,
    totals: Any,
    band: Band | None,
    rounded: Rounded | None,
) -> tuple[Any, Any]:
    """Fold some tiles into the running sums. Returns each query's peak and total weight."""
    peaks, size = old_peaks, problem.query.columns
    is_first_batch = address_of(tiles) == address_of(space.order)
    rows_per_tile = (WIDTH + tiles.size - 1) // tiles.size
    for number in range(tiles.size):
        key, place = tiles[number], number * TILE_SIZE
        if is_first_batch:
            _prefetch_rows(problem, block, number * rows_per_tile, rows_per_tile)
        is_rounded = False
        if rounded is not None:
            is_rounded = rounded.is_ready[0] != 0
            if is_rounded:
                write_scores(rounded, key, keys.stride, size, block.height, space.weights, place)
        if not is_rounded:
            _write_scores(space, keys, key, size, block.height, place)
        if band is not None:
            cap_tile(band, space.weights, place)
        _apply_masking(problem, summary, space, block, key, place)
        if band is not None:
            hide_in_tile(band, space.weights, place, key)
        for row in range(HEIGHT):
            peaks = larger(simd.load(space.weights, place + row * WIDTH, WIDTH), peaks)

    shifts = simd.select(peaks == -INFINITY, ZERO, peaks)
    decay = exp(old_peaks - shifts)
    if rounded is not None:  # noqa: SIM102 (Numba drops the branch only if it tests this alone)
        if rounded.is_ready[0]:
            added, scales = round_weights(rounded, space.weights, tiles, shifts)
            layout = values.stride, problem.value.columns, block.height
            add_values(rounded, space.weights, tiles, layout, (decay, scales), space.sums)
            return peaks, fma(totals, decay, added)
    added = simd.splat(ZERO, WIDTH)
    for place in range(0, tiles.size * TILE_SIZE, WIDTH):
        weights = exp(simd.load(space.weights, place, WIDTH) - shifts)
        simd.store(space.weights, place, weights)
        added = added + weights

    for column in range(0, problem.value.columns, HEIGHT):
        sums = load_scaled_tile(space.sums, column * WIDTH, decay)
        for number in range(tiles.size):
            start, place = tiles[number] * values.stride + column, number * TILE_SIZE
            sums = add_product(
                sums,
                values.data,
                start,
                1,
                values.stride,
                space.weights,
                place,
                WIDTH,
                HEIGHT,
                block.height,
            )
        store_tile(space.sums, column * WIDTH, sums)
    return peaks, fma(totals, decay, added)


@jit_inline
def _recall_tiles(
    space: _Workspace, first: int, end: int, peaks: Any, values_are_finite: Any
) -> int:
    """Move up the tiles that were put off and may matter after all. Returns where they end."""
    negligible = EXP_UNDERFLOW - largest(ZERO - peaks)
    stop = first
    for index in range(first, end):
        ceiling = space.ceilings[index]
        if not (values_are_finite and (ceiling < negligible or ceiling == -INFINITY)):
            space.order[stop] = space.order[index]
            stop += 1
    return stop


@jit_inline
def _write_block(
    problem: Problem, sums: Array, values: Packed, totals: Any, start: int, height: int
) -> None:
    out, factors = problem.out, ONE / totals
    is_zeroed = gives_zeros(problem.masking, totals)
    for column in range(out.columns):
        result = simd.load(sums, column * WIDTH, WIDTH) * factors
        simd.store(sums, column * WIDTH, simd.select(is_zeroed, values.zero_sums[column], result))
    transpose(out.data, start, out.row_stride, sums, 0, WIDTH, out.columns, out.columns, height)


@jit
def workspace_for(ctx: Context, problem: Problem) -> _Workspace:
    tile_count = (problem.value.rows + HEIGHT - 1) // HEIGHT
    return _Workspace(
        scratch(ctx, problem.query.columns * WIDTH, np.float32),
        scratch(ctx, _TILES_PER_BATCH * TILE_SIZE, np.float32),
        scratch(ctx, TILE_SIZE, np.float32),
        scratch(ctx, round_up(problem.value.columns, HEIGHT) * WIDTH, np.float32),
        scratch(ctx, tile_count, np.int64),
        scratch(ctx, tile_count, np.float32),
    )


@jit_inline
def block_at(problem: Problem, summary: MaskSummary, batch: int, head: int, row: int) -> _Block:
    query, _, _, mask, bias, out, _ = problem
    return _Block(
        start_of(query, out, batch, head) + row * query.row_stride,
        start_of(out, out, batch, head) + row * out.row_stride,
        min(out.rows - row, WIDTH),
        start_of(bias, out, batch, head) + row * bias.row_stride,
        summary_start(summary, mask, batch, head, row // WIDTH),
        summary_start(summary, bias, batch, head, row // WIDTH),
    )


@jit_inline
def begin_block(
    problem: Problem,
    summary: MaskSummary,
    space: _Workspace,
    block: _Block,
    keys: Packed,
    seen: range,
) -> tuple[int, int]:
    """Load the queries, and order the tiles of the keys `seen`, as `_order_tiles` returns them."""
    norm = _load_queries(problem, space.queries, block.query_start, block.height)
    return _order_tiles(problem, summary, space, block, norm * keys.bound * _ROUNDING_MARGIN, seen)


@jit_inline
def finish_block(
    problem: Problem,
    summary: MaskSummary,
    space: _Workspace,
    block: _Block,
    keys: Packed,
    values: Packed,
    tile_counts: tuple[int, int],
    band: Band | None,
    rounded: Rounded | None,
) -> None:
    if rounded is not None:
        round_queries(rounded, space.queries, problem.query.columns)
    fill(space.sums, 0, ZERO, space.sums.size)
    peaks, totals = simd.splat(-INFINITY, WIDTH), simd.splat(ZERO, WIDTH)
    first, (stop, end) = 0, tile_counts
    for is_first_pass in (True, False):
        for start in range(first, stop, _TILES_PER_BATCH):
            tiles = space.order[start : min(start + _TILES_PER_BATCH, stop)]
            peaks, totals = _attend_batch(
                problem, summary, space, block, keys, values, tiles, peaks, totals, band, rounded
            )
        if is_first_pass:
            first, stop = stop, _recall_tiles(space, stop, end, peaks, values.bound < INFINITY)
    _write_block(problem, space.sums, values, totals, block.out_start, block.height)


@jit
def attend_by_tiles(
    ctx: Context,
    task: int,
    shares: int,
    problem: Problem,
    summary: MaskSummary,
    may_round: bool | None,
) -> None:
    """One head, or every `shares`-th block of it, which spreads a causal mask's work evenly.

    If `may_round` is None, the code for int16 is not compiled in.
    """
    _, key, value, _, _, out, _ = problem
    plane = task // shares
    batch, head = plane // out.heads, plane % out.heads
    keys = _pack(ctx, key, start_of(key, out, batch, head), value.rows)
    values = _pack(ctx, value, start_of(value, out, batch, head), value.rows)
    space = workspace_for(ctx, problem)
    head_rows = ctx, keys, values, out.rows // shares, round_up(value.rows, HEIGHT)
    rounded = if_any_given((may_round,), round_head, head_rows)
    for row in range(task % shares * WIDTH, out.rows, shares * WIDTH):
        block = block_at(problem, summary, batch, head, row)
        tile_counts = begin_block(problem, summary, space, block, keys, range(value.rows))
        is_short = block.height * value.rows * _LANES_PER_ROW < (tile_counts[0] - 1) * TILE_SIZE
        if is_short:  # only the last block can be
            attend_rows(ctx, problem, range(plane, plane + 1), row)
            break
        finish_block(problem, summary, space, block, keys, values, tile_counts, None, rounded)

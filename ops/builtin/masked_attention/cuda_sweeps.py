"""The CUDA attention kernel proper: a running softmax over tiles of keys."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_attention.cuda_survey import (
    could_have_weight,
    first_record,
    place_of_offsets,
    spans_of,
    stored_flags,
)
from opwright.ops.builtin.masked_attention.cuda_tiles import (
    head_start,
    load_rows,
    own_rows,
    row_starts,
)
from opwright.ops.builtin.masked_softmax.cuda_masking import (
    accumulate,
    gives_zeros,
    logits_of,
    weights_of,
)
from opwright.ops.cuda.indexing import rounded_down

MOST_SHARES = 32
_MOST_SHARES = tl.constexpr(MOST_SHARES)


class Shares(NamedTuple):
    """With few queries, the keys are shared out among programs, and `join_shares` ends the work."""

    states: Array
    """For each row and share: the weighted values, then the peak and the total."""
    in_a_row: np.int32
    tiles: np.int32
    """In each share."""


@triton.jit
def _load_keys(start, planes, keys, key_count, feature, size, LANES: tl.constexpr):
    """A tile of the keys or the values. `key_count` is None for a tile known to be whole.

    `keys` is the first one, and the offsets from it. Those take 32 bits, which saves registers.
    """
    first, lanes = keys
    stride = rounded_down(planes.row_stride, LANES)
    is_inside = (feature < rounded_down(size, LANES))[None, :]
    if key_count is not None:
        is_inside &= (lanes < key_count - first)[:, None]
    offsets = lanes[:, None] * stride.to(tl.int32) + feature[None, :]
    return tl.load(start + first * stride + offsets, is_inside, 0)


@triton.jit
def _scores(operands, starts, sizes, rows, queries, key, key_count, LANES: tl.constexpr):
    """With one lane, heads may be of any size, and float32 is multiplied exactly."""
    DEPTH: tl.constexpr = queries.shape[1]
    if LANES > 1:
        feature = tl.arange(0, DEPTH)
        keys = _load_keys(starts[0], operands[1], key, key_count, feature, sizes.key_size, LANES)
        return tl.dot(queries, tl.trans(keys), input_precision="tf32")
    scores = tl.zeros((queries.shape[0], key[1].shape[0]), tl.float32)
    for first in range(0, sizes.key_size, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        part = load_rows(operands[0], rows, feature, sizes.key_size, 1)
        keys = _load_keys(starts[0], operands[1], key, key_count, feature, sizes.key_size, 1)
        scores = tl.dot(part, tl.trans(keys), scores, input_precision="ieee")
    return scores


@triton.jit
def _take_in(state, logits, scale, values, LANES: tl.constexpr):
    result, peak, total = state
    weights, factor, peak, total = accumulate(logits, peak, total, scale)
    result = tl.dot(
        weights.to(values.dtype), values, result * factor, "tf32" if LANES > 1 else "ieee"
    )
    return result, peak, total


@triton.jit
def _finish(result, total, masking, sizes, value, value_start, feature):
    """Divide by the total weight. A row of zero weights still picks up NaN from the values."""
    is_zeroed = gives_zeros(masking, total) | (sizes.keys == 0)
    result *= tl.where(is_zeroed, 0.0, 1 / total)
    if masking.zeroes_nan_rows:  # noqa: SIM102 (`and` would evaluate both sides)
        if tl.max((total != total).to(tl.int32)) == 1:
            zeros = tl.zeros(feature.shape, tl.float32)
            for first in range(0, sizes.keys, 8):
                key = first, tl.arange(0, 8)
                values = _load_keys(
                    value_start, value, key, sizes.keys, feature, sizes.value_size, 1
                )
                zeros += tl.sum(values.to(tl.float32) * 0, 0)
            result = tl.where(total != total, zeros[None, :], result)
    return result


@triton.jit
def attend(
    out,
    operands,
    mask,
    bias,
    masking,
    sizes,
    survey,
    shares,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    FEATURES: tl.constexpr,
    LANES: tl.constexpr,
    IS_TALL: tl.constexpr,
):
    blocks, tiles = tl.cdiv(sizes.group * sizes.queries, QUERIES), tl.cdiv(sizes.keys, KEYS)
    task, feature, share = tl.program_id(0), tl.arange(0, FEATURES), 0
    if not IS_TALL:
        task, share = task // shares.in_a_row, task % shares.in_a_row
    if LANES == 1:
        across = tl.cdiv(sizes.value_size, FEATURES)
        task, feature = task // across, task % across * FEATURES + feature
    # Under a causal mask the last rows take longest, so they go first.
    plane, block = task // blocks, blocks - 1 - task % blocks
    rows = own_rows(sizes, plane, block, QUERIES)
    batch, head = rows[0], plane % (sizes.heads // sizes.group) * sizes.group
    starts = (
        head_start(operands[1], batch, head, LANES),
        head_start(operands[2], batch, head, LANES),
    )
    queries = load_rows(operands[0], rows, tl.arange(0, FEATURES), sizes.key_size, LANES)
    nothing, lanes = tl.zeros((QUERIES, 1), tl.float32), tl.arange(0, KEYS)
    state = tl.zeros((QUERIES, FEATURES), tl.float32), nothing - float("inf"), nothing
    if survey is not None:
        record = first_record(survey, sizes, plane, block)

    if IS_TALL:
        span, done = (tiles * 0, tiles), (tiles * 0, tiles)
        if survey is not None:
            span, done, highest = spans_of(survey, record)
        # Plain tiles keep their peak as a score, which takes a scale that preserves the order.
        keeps_order = (masking.scale > 0) & (masking.scale < float("inf"))
        done = done[0], tl.where(keeps_order, tl.minimum(done[1], sizes.keys // KEYS), done[0])
        for tile in range(done[0], done[1]):
            key = tile * KEYS, lanes
            scores = _scores(operands, starts, sizes, rows, queries, key, None, LANES)
            values = _load_keys(starts[1], operands[2], key, None, feature, sizes.value_size, LANES)
            state = _take_in(state, scores, masking.scale, values, LANES)
        state = state[0], state[1] * tl.where(keeps_order, masking.scale, 1.0), state[2]
    else:
        span = share * shares.tiles, tl.minimum((share + 1) * shares.tiles, tiles)
        done = span[1], span[1]

    # Masking takes registers, so a tall tile is then taken in halves.
    PARTS: tl.constexpr = 2 if IS_TALL else 1
    WIDTH: tl.constexpr = KEYS // PARTS
    has_more = tiles >= 0
    while tl.condition(has_more, disable_licm=True):
        gap = done[1] - done[0]
        for step in range(span[0] * PARTS, (span[1] - gap) * PARTS):
            part = tl.where(step < done[0] * PARTS, step, step + gap * PARTS)
            tile, skipped, column = part // PARTS, part % PARTS * WIDTH, tl.arange(0, WIDTH)
            key, is_masked, offsets = (part * WIDTH, column), False, 0.0
            if mask is not None:
                is_masked = stored_flags(survey, record + tile, skipped, QUERIES, WIDTH)
            if bias is not None:
                offsets = tl.load(
                    place_of_offsets(survey, record + tile, skipped, column, QUERIES, KEYS)
                )
            scores = _scores(operands, starts, sizes, rows, queries, key, sizes.keys, LANES)
            logits = logits_of(
                masking, scores, is_masked, offsets, mask is not None, bias is not None
            )
            logits = tl.where((column < sizes.keys - key[0])[None, :], logits, -float("inf"))
            values = _load_keys(
                starts[1], operands[2], key, sizes.keys, feature, sizes.value_size, LANES
            )
            state = _take_in(state, logits, 1.0, values, LANES)
        has_more = tiles < 0
        if IS_TALL and survey is not None:
            if span[1] - span[0] < tiles:
                again = load_rows(operands[0], rows, feature, sizes.key_size, LANES)
                has_more = could_have_weight(survey, masking, highest, again, state[1], rows[3])
            span, done = (tiles * 0, tiles), span

    result, peak, total = state
    is_inside = rows[3][:, None] & (feature < rounded_down(sizes.value_size, LANES))[None, :]
    if IS_TALL or shares.in_a_row == 1:
        result = _finish(result, total, masking, sizes, operands[2], starts[1], feature)
        tl.store(row_starts(out, rows, LANES) + feature[None, :], result, is_inside)
    else:
        row = ((batch.to(tl.int64) * sizes.heads + rows[1]) * sizes.queries + rows[2])[:, None]
        stored = shares.states + (row * shares.in_a_row + share) * (sizes.value_size + 2)
        tl.store(stored + feature[None, :], result, is_inside)
        tl.store(stored + sizes.value_size, peak, rows[3][:, None])
        tl.store(stored + sizes.value_size + 1, total, rows[3][:, None])


@triton.jit
def join_shares(out, value, masking, sizes, shares, FEATURES: tl.constexpr):
    across, share = tl.cdiv(sizes.value_size, FEATURES), tl.arange(0, _MOST_SHARES)[:, None]
    row, feature = (
        tl.program_id(0) // across,
        tl.program_id(0) % across * FEATURES + tl.arange(0, FEATURES),
    )
    query, head, batch = (
        row % sizes.queries,
        row // sizes.queries % sizes.heads,
        row // sizes.queries // sizes.heads,
    )
    stored = shares.states + (row.to(tl.int64) * shares.in_a_row + share) * (sizes.value_size + 2)
    is_share, is_feature = share < shares.in_a_row, (feature < sizes.value_size)[None, :]
    peaks = tl.load(stored + sizes.value_size, is_share, -float("inf"))
    factors = weights_of(peaks, tl.max(peaks))
    total = tl.sum(tl.load(stored + sizes.value_size + 1, is_share, 0) * factors, 0, keep_dims=True)
    results = tl.load(stored + feature[None, :], is_share & is_feature, 0)
    result = tl.sum(results * factors, 0, keep_dims=True)
    result = _finish(
        result, total, masking, sizes, value, head_start(value, batch, head, 1), feature
    )
    start = head_start(out, batch, head, 1) + query * out.row_stride
    tl.store(start + feature[None, :], result, is_feature)

"""The MaskedAttention kernel for CUDA: a running softmax over tiles of keys.

A tile is skipped only where that provably changes nothing. If the fill replaces every score of a
tile, its logits are known without its keys, and it is put off. Afterwards such tiles are dropped
if their highest logit has no weight for any query, and their values are finite.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from opwright.ops.cuda import Buffer, Context
from opwright.ops.cuda.tiles import IN_PYTHON, program
from opwright.ops.kernel import Tensor
from opwright.ops.masked_attention.cpu_problem import View, operand_view, scores_shape, view_of
from opwright.ops.masked_softmax.cpu_masking import masking_of
from opwright.ops.masked_softmax.cuda import accumulate, gives_zeros, logits_of, shift_for
from opwright.ops.shapes import require

# The sides that `tl.dot` takes, up to what leaves room in shared memory.
_NARROWEST, _WIDEST = 16, 128


class _Planes(NamedTuple):
    data: Any
    heads: int
    batch_stride: int
    head_stride: int
    row_stride: int
    repeats_columns: bool


class _Sizes(NamedTuple):
    heads: int
    queries: int
    keys: int
    key_size: int
    value_size: int


@triton.jit
def _pointers(planes, sizes, plane, row, column):
    batch, head = plane // sizes.heads, plane % sizes.heads * planes.heads // sizes.heads
    if planes.repeats_columns:
        column = column * 0
    start = planes.data + batch * planes.batch_stride + head * planes.head_stride
    return start + row * planes.row_stride + column


@triton.jit
def _load(planes, sizes, plane, row, rows, column, columns):
    pointers = _pointers(planes, sizes, plane, row[:, None], column[None, :])
    return tl.load(pointers, (row < rows)[:, None] & (column < columns)[None, :], 0)


@triton.jit
def _scores(query, key, sizes, plane, row, column, DEPTH: tl.constexpr):
    scores = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    for first in range(0, sizes.key_size, DEPTH):
        feature = first + tl.arange(0, DEPTH)
        queries = _load(query, sizes, plane, row, sizes.queries, feature, sizes.key_size)
        keys = _load(key, sizes, plane, column, sizes.keys, feature, sizes.key_size)
        scores = tl.dot(queries, tl.trans(keys), scores, input_precision="ieee")
    return scores


@triton.jit
def _sweep(
    inputs,
    masking,
    sizes,
    plane,
    row,
    feature,
    state,
    takes_masked_tiles: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Take in the wholly masked tiles, or the others. Also gives the top logit of those left."""
    query, key, value, mask, bias = inputs
    result, peak, total = state
    highest_left = tl.full(peak.shape, -float("inf"), tl.float32)
    for first in range(0, sizes.keys, KEYS):
        column = first + tl.arange(0, KEYS)
        is_inside = (row < sizes.queries)[:, None] & (column < sizes.keys)[None, :]
        is_masked, offsets = None, None
        if bias is not None:
            offsets = _load(bias, sizes, plane, row, sizes.queries, column, sizes.keys)
        is_taken = tl.full((), True, tl.int1)
        if mask is not None:
            flags = _load(mask, sizes, plane, row, sizes.queries, column, sizes.keys)
            is_masked = (flags != 0) != masking.invert
            if masking.replaces_score:
                is_taken = (
                    tl.max((is_inside & ~is_masked).to(tl.int32)) == 0
                ) == takes_masked_tiles
        values = _load(value, sizes, plane, column, sizes.keys, feature, sizes.value_size)
        if is_taken:
            scores = _scores(query, key, sizes, plane, row, column, DEPTH)
            logits = logits_of(masking, scores, is_masked, offsets)
            logits = tl.where(is_inside, logits, -float("inf"))
            weights, factor, peak, total = accumulate(logits, peak, total)
            if masking.zeroes_nan_rows:  # only the values may then bring NaN into the result
                weights = tl.where(weights == weights, weights, 0.0)
                factor = tl.where(factor == factor, factor, 0.0)
            result = tl.dot(weights.to(values.dtype), values, result * factor, "ieee")
        elif not takes_masked_tiles:
            known = logits_of(masking, tl.zeros(is_inside.shape, tl.float32), is_masked, offsets)
            are_finite = tl.min((tl.abs(values) < float("inf")).to(tl.int32)) == 1
            known = tl.where((known == known) & are_finite, known, float("inf"))
            known = tl.where(is_inside, known, -float("inf"))
            highest_left = tl.maximum(highest_left, tl.max(known, 1, keep_dims=True))
    return (result, peak, total), highest_left


@triton.jit
def _attend(
    out,
    inputs,
    masking,
    sizes,
    puts_tiles_off,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    FEATURES: tl.constexpr,
):
    across, down = tl.cdiv(sizes.value_size, FEATURES), tl.cdiv(sizes.queries, QUERIES)
    feature = program() % across * FEATURES + tl.arange(0, FEATURES)
    row = program() // across % down * QUERIES + tl.arange(0, QUERIES)
    plane = program() // across // down
    nothing = tl.zeros((QUERIES, 1), tl.float32)
    state = tl.zeros((QUERIES, FEATURES), tl.float32), nothing - float("inf"), nothing
    state, highest = _sweep(inputs, masking, sizes, plane, row, feature, state, False, KEYS, DEPTH)
    if puts_tiles_off:
        has_weight = ~(tl.exp(highest - shift_for(state[1])) == 0)
        # Until a query has seen a key, any finite logit could become its peak.
        is_first = (state[1] == -float("inf")) & (highest > -float("inf"))
        if tl.max((has_weight | is_first).to(tl.int32)) == 1:
            state, highest = _sweep(
                inputs, masking, sizes, plane, row, feature, state, True, KEYS, DEPTH
            )
    result, _, total = state
    # Weights of zero still pick up a NaN or an infinity from the values.
    result *= tl.where(gives_zeros(masking, total) | (sizes.keys == 0), 0.0, 1 / total)
    is_inside = (row < sizes.queries)[:, None] & (feature < sizes.value_size)[None, :]
    tl.store(_pointers(out, sizes, plane, row[:, None], feature[None, :]), result, is_inside)


def _tensor(buffer: Any) -> Tensor:
    return Tensor(buffer, np.array(buffer.shape if buffer else (), np.int64))


def _planes(view: View) -> _Planes | None:
    if view.data is None:
        return None
    strides = view.batch_stride, view.head_stride, view.row_stride
    return _Planes(view.data, view.heads, *strides, view.columns == 1)


def _side(size: int, widest: int) -> int:
    return int(min(max(triton.next_power_of_2(size), _NARROWEST), widest))


def masked_attention(
    ctx: Context,
    query: Buffer,
    key: Buffer,
    value: Buffer,
    scale: Any,
    fill: Any,
    mask: Buffer | None,
    bias: Buffer | None,
    spans: Buffer | None,
    first_query: int,
    heads: int,
    kv_heads: int,
    merge_heads: int,
    invert: int,
    fills: int,
    zeroes: int,
) -> None:
    require(spans is None, "the CUDA kernel does not take a packed batch (spans)")
    masking = masking_of(scale, fill, invert, fills, zeroes)
    queries = operand_view(_tensor(query), heads)
    keys, values = operand_view(_tensor(key), kv_heads), operand_view(_tensor(value), kv_heads)
    flags, offsets = _tensor(mask), _tensor(bias)
    shape = scores_shape(IN_PYTHON, queries, keys, values, flags.shape, offsets.shape)
    batches, head_count, rows, key_count = shape.tolist()
    merged = (batches, rows, head_count * values.columns)
    out = ctx.output(0, merged if merge_heads else (batches, head_count, rows, values.columns))
    if out.size == 0:
        return
    # float32 is multiplied exactly, without tensor cores, and takes many more registers.
    longest = 32 if query.dtype.itemsize == 4 else 64
    tile: dict[str, Any] = {
        "QUERIES": _side(rows, longest),
        "KEYS": longest,
        "DEPTH": _side(keys.columns, 2 * longest),
        "FEATURES": _side(values.columns, _WIDEST),
    }
    tiles = triton.cdiv(rows, tile["QUERIES"]) * triton.cdiv(values.columns, tile["FEATURES"])
    ctx.launch(
        _attend,
        batches * head_count * tiles,
        _planes(view_of(_tensor(out), head_count if merge_heads else 0)),
        tuple(map(_planes, (queries, keys, values, view_of(flags, 0), view_of(offsets, 0)))),
        masking,
        _Sizes(head_count, rows, key_count, keys.columns, values.columns),
        mask is not None and masking.replaces_score,
        **tile,
    )

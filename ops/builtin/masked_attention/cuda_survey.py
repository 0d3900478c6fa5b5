"""A first pass over the mask and the bias, which most heads share.

It packs the mask into bits and the bias into whole tiles, and marks each tile. A plain tile leaves
its scores as they are. A low tile makes every logit very low, so it can be skipped, unless a score
makes up for that or a value is not finite. To prove that, the pass finds the largest key.
"""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from opwright.models.dtypes import Array, DType
from opwright.ops.builtin.masked_attention.cpu_problem import Problem
from opwright.ops.builtin.masked_attention.cuda_tiles import (
    SHORT_TILE,
    TALL_TILE,
    Sizes,
    has_vector_rows,
    keys_in_tile,
    load_rows,
    own_rows,
)
from opwright.ops.builtin.masked_softmax.cuda_masking import logits_of
from opwright.ops.cuda import Form, device_scratch, launcher
from opwright.ops.cuda.indexing import blocks_of, rounded_down
from opwright.ops.kernel import Context, jit
from opwright.ops.kernel.native import address_of, array_at

# A tile's mark. That of a low one is its highest logit at a score of 0.
_PLAIN, _MIXED, _VERY_LOW = tl.constexpr(0.0), tl.constexpr(1.0), tl.constexpr(-1000.0)
_PARTS = 512
_PART_COUNT, _STEP = tl.constexpr(_PARTS), tl.constexpr(4096)
# float32's exp is 0 below -104.
_NO_WEIGHT, _ROUNDING_MARGIN = tl.constexpr(-110.0), tl.constexpr(1.01)
# With fewer tiles in a row, reading the keys once more costs more than skipping saves.
_FEWEST_TILES_TO_SKIP = 4


class Survey(NamedTuple):
    bits: Array
    """For each tile and row."""
    offsets: Array
    """The bias, one tile after another."""
    marks: Array
    largest: Array
    """The largest key in each part of them, or NaN if a value in that part is not finite."""
    may_skip: bool
    batches: np.int32
    planes: np.int32
    """In one batch. Each of these three counts is 1 where the mask and the bias broadcast."""
    blocks: np.int32
    tiles: np.int32


@triton.jit
def _largest(data, count, part):
    """NaN counts as infinite."""
    LANES: tl.constexpr = 128 // data.dtype.element_ty.primitive_bitwidth
    largest, lanes = tl.zeros((_STEP,), tl.float32), tl.arange(0, _STEP)
    for first in range(part.to(tl.int64) * _STEP, count, _PART_COUNT * _STEP):
        index = rounded_down(first, _STEP) + lanes
        sizes = tl.abs(tl.load(data + index, index < rounded_down(count, LANES), 0)).to(tl.float32)
        largest = tl.maximum(largest, tl.where(sizes == sizes, sizes, float("inf")))
    return tl.max(largest)


@triton.jit
def place_of_offsets(survey, record, skipped, column, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Some columns of a tile, after the first `skipped`."""
    start = tl.multiple_of(survey.offsets + record * (QUERIES * KEYS) + skipped, 16)
    return start + (tl.arange(0, QUERIES)[:, None] * KEYS + column[None, :])


@triton.jit
def stored_flags(survey, record, skipped, QUERIES: tl.constexpr, WIDTH: tl.constexpr):
    bits = tl.load(survey.bits + record * QUERIES + tl.arange(0, QUERIES)) >> skipped
    if WIDTH <= 32:
        bits = bits.to(tl.int32)
    return bits[:, None] >> tl.arange(0, WIDTH)[None, :] & 1 != 0


@triton.jit
def _survey(
    operands,
    counts,
    mask,
    bias,
    masking,
    sizes,
    survey,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MASK_LANES: tl.constexpr,
    BIAS_LANES: tl.constexpr,
):
    record = tl.program_id(0) - tl.where(survey.may_skip, _PART_COUNT, 0)
    if record < 0:
        part = tl.program_id(0)
        key, value = _largest(operands[0], counts[0], part), _largest(operands[1], counts[1], part)
        tl.store(survey.largest + part, tl.where(value < float("inf"), key, float("nan")))
        return
    strip, lanes = record // survey.tiles, tl.arange(0, KEYS)
    column, block, plane = (
        record % survey.tiles * KEYS + lanes,
        strip % survey.blocks,
        strip // survey.blocks,
    )
    plane = plane // survey.planes * (sizes.heads // sizes.group) + plane % survey.planes
    rows = own_rows(sizes, plane, block, QUERIES)
    is_inside = rows[3][:, None] & (column < sizes.keys)[None, :]
    is_masked, offsets, is_changed = False, 0.0, tl.zeros((QUERIES, KEYS), tl.int1)
    if bias is not None:
        offsets = load_rows(bias, rows, column, sizes.keys, BIAS_LANES)
        is_changed |= offsets != 0
        tl.store(place_of_offsets(survey, record.to(tl.int64), 0, lanes, QUERIES, KEYS), offsets)
    if mask is not None:
        is_masked = (load_rows(mask, rows, column, sizes.keys, MASK_LANES) != 0) != masking.invert
        is_changed |= is_masked
        bits = tl.xor_sum(is_masked.to(tl.int64) << lanes.to(tl.int64)[None, :], 1)
        tl.store(survey.bits + record.to(tl.int64) * QUERIES + tl.arange(0, QUERIES), bits)
    zeros = tl.zeros((QUERIES, KEYS), tl.float32)
    logits = logits_of(masking, zeros, is_masked, offsets, mask is not None, bias is not None)
    marks = tl.where(logits < _VERY_LOW, logits, tl.where(is_changed, _MIXED, _PLAIN))
    highest = tl.max(tl.where(is_inside, marks, -float("inf")))
    is_plain = tl.max((is_inside & is_changed).to(tl.int32)) == 0
    tl.store(
        survey.marks + record, tl.where(is_plain, _PLAIN, tl.where(highest < 0, highest, _MIXED))
    )


@triton.jit
def first_record(survey, sizes, plane, block):
    """That of the first tile in a block of rows."""
    planes_in_batch = sizes.heads // sizes.group
    batch = tl.minimum(plane // planes_in_batch, survey.batches - 1)
    plane = batch * survey.planes + tl.minimum(plane % planes_in_batch, survey.planes - 1)
    return (plane * survey.blocks + tl.minimum(block, survey.blocks - 1)).to(
        tl.int64
    ) * survey.tiles


@triton.jit
def spans_of(survey, record):
    """The tiles outside which all are low, a run of plain ones, and the highest low logit."""
    first, stop, plain_first, plain_stop, plain_count = survey.tiles, 0, survey.tiles, 0, 0
    highest = -float("inf")
    for start in range(0, survey.tiles, 32):
        tile = start + tl.arange(0, 32)
        marks = tl.load(survey.marks + record + tile, tile < survey.tiles, -float("inf"))
        first = tl.minimum(first, tl.min(tl.where(marks >= 0, tile, survey.tiles)))
        stop = tl.maximum(stop, tl.max(tl.where(marks >= 0, tile + 1, 0)))
        plain_first = tl.minimum(plain_first, tl.min(tl.where(marks == _PLAIN, tile, survey.tiles)))
        plain_stop = tl.maximum(plain_stop, tl.max(tl.where(marks == _PLAIN, tile + 1, 0)))
        plain_count += tl.sum((marks == _PLAIN).to(tl.int32))
        highest = tl.maximum(highest, tl.max(tl.where(marks < 0, marks, -float("inf"))))
    first = tl.where(survey.may_skip, tl.minimum(first, stop), 0)
    stop = tl.where(survey.may_skip, stop, survey.tiles)
    is_one_run = plain_stop - plain_first == plain_count
    plain = tl.where(is_one_run, plain_first, first), tl.where(is_one_run, plain_stop, first)
    return (first, stop), plain, highest


@triton.jit
def could_have_weight(survey, masking, highest, queries, peak, is_row):
    """Whether a skipped tile could change any row, whose `peak` is that of the other tiles."""
    parts = tl.load(survey.largest + tl.arange(0, _PART_COUNT))
    largest_key = tl.max(parts) + tl.sum(parts * 0)
    largest_score = tl.sum(tl.abs(queries.to(tl.float32)), 1, keep_dims=True) * largest_key
    ceiling = highest + largest_score * tl.abs(masking.scale) * _ROUNDING_MARGIN
    has_none = (ceiling == -float("inf")) | (ceiling - peak < _NO_WEIGHT)
    return tl.max((is_row[:, None] & ~has_none).to(tl.int32)) == 1


def _forms(dtype: DType) -> list[Form]:
    """For short tiles, for tall ones, and for tall ones whose mask and bias have whole vectors."""
    keys = keys_in_tile(dtype.itemsize)
    elements = {"KEYS": keys, "MASK_LANES": 1, "BIAS_LANES": 1}
    vectors = {"KEYS": keys, "MASK_LANES": 16, "BIAS_LANES": 4}
    return [
        Form(elements | {"QUERIES": SHORT_TILE}),
        Form(elements | {"QUERIES": TALL_TILE}, ("operands",), warps=8),
        Form(vectors | {"QUERIES": TALL_TILE}, ("operands", "mask", "bias"), warps=8),
    ]


_launch_survey = launcher(_survey, _forms)


@jit
def surveyed(
    ctx: Context, problem: Problem, mask: Any, bias: Any, sizes: Sizes, height: int, is_whole: bool
) -> Survey:
    """`mask` and `bias` are `Planes` or None. A sequence of a packed batch is not `is_whole`."""
    _, key, value, flags, offsets, _, masking = problem
    has_heads = max(flags.heads, offsets.heads) > 1
    has_rows = max(flags.rows, offsets.rows) > 1 or (has_heads and sizes.group > 1)
    batches, planes = (
        max(flags.batches, offsets.batches),
        sizes.heads // sizes.group if has_heads else 1,
    )
    blocks = blocks_of(sizes.group * sizes.queries, height) if has_rows else 1
    tiles = blocks_of(sizes.keys, keys_in_tile(key.data.itemsize))
    records, is_tall = int(batches * planes * blocks * tiles), height > SHORT_TILE
    may_skip = is_tall and is_whole and tiles >= _FEWEST_TILES_TO_SKIP
    bit_words = 0 if mask is None else records * height
    offset_count = 0 if bias is None else records * height * keys_in_tile(key.data.itemsize)
    floats = device_scratch(ctx, offset_count + 2 * bit_words + _PARTS + records, np.float32)
    bits = array_at(address_of(floats[offset_count:]), bit_words, np.int64)
    largest = floats[offset_count + 2 * bit_words :]
    counts = np.int32(batches), np.int32(planes), np.int32(blocks), np.int32(tiles)
    survey = Survey(bits, floats, largest[_PARTS:], largest, may_skip, *counts)
    # A fill that replaces the score leaves no key a way to make up for it.
    hides_scores = bias is None and masking.replaces_score
    operands = (key.data, value.data), (0 if hides_scores else key.data.size, value.data.size)
    has_vectors = is_whole and (mask is None or has_vector_rows(flags))
    has_vectors = has_vectors and (bias is None or has_vector_rows(offsets))
    arguments = (*operands, mask, bias, masking, sizes, survey)
    _launch_survey(ctx, records + _PARTS * may_skip, arguments, is_tall * (1 + has_vectors))
    return survey

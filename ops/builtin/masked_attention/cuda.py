"""MaskedAttention on CUDA: choosing the form of the kernel, and sharing out the work."""

from typing import Any

import numpy as np

from opwright.models.dtypes import DType
from opwright.ops.builtin.masked_attention.cpu_packed import sequence_of, sequence_offsets
from opwright.ops.builtin.masked_attention.cpu_problem import Problem, View, lay_out, problem_of
from opwright.ops.builtin.masked_attention.cuda_survey import surveyed
from opwright.ops.builtin.masked_attention.cuda_sweeps import (
    MOST_SHARES,
    Shares,
    attend,
    join_shares,
)
from opwright.ops.builtin.masked_attention.cuda_tiles import (
    SHORT_TILE,
    TALL_TILE,
    Sizes,
    has_vector_rows,
    keys_in_tile,
    planes_of,
)
from opwright.ops.builtin.masked_softmax.cpu_masking import masking_of
from opwright.ops.cuda import (
    Form,
    allows_tf32,
    compiled,
    device_scratch,
    launcher,
    output,
    reads_on_host,
)
from opwright.ops.cuda.indexing import VECTOR_BYTES, blocks_of
from opwright.ops.kernel import Context, Tensor, jit, require
from opwright.ops.kernel.native import array_at
from opwright.ops.kernel.tensors import if_any_given, or_empty

_NARROW, _WIDE = 64, 128
# A few for each multiprocessor of a large card.
_PROGRAMS_WANTED = 512
_FEWEST_TILES_IN_A_SHARE = 4
# The registers of a thread, if three programs are to share a multiprocessor.
_FOR_THREE_PROGRAMS = 168


def _forms(dtype: DType) -> list[Form]:
    """One for any head size and alignment, then short and tall ones for each width."""
    keys, lanes = keys_in_tile(dtype.itemsize), VECTOR_BYTES // dtype.itemsize

    def form(queries: int, features: int, lanes: int, warps: int) -> Form:
        tile = {"QUERIES": queries, "KEYS": keys, "FEATURES": features, "LANES": lanes}
        aligned = ("out", "operands") * (lanes > 1)
        return Form(tile | {"IS_TALL": queries > SHORT_TILE}, aligned, warps)

    return [
        form(SHORT_TILE, _NARROW, 1, warps=8),
        *(form(SHORT_TILE, width, lanes, warps=4) for width in (_NARROW, _WIDE)),
        form(TALL_TILE, _NARROW, lanes, warps=4)._replace(registers=_FOR_THREE_PROGRAMS),
        form(TALL_TILE, _WIDE, lanes, warps=4),
    ]


_launch_attention = launcher(attend, _forms)
_launch_joining = launcher(join_shares, Form({"FEATURES": _NARROW}))


@jit
def _suits_tensor_cores(ctx: Context, problem: Problem) -> bool:
    query, key, value, _, _, out, _ = problem
    if max(key.columns, value.columns) > _WIDE or not (out.data.itemsize == 2 or allows_tf32(ctx)):
        return False
    are_whole = has_vector_rows(query) and has_vector_rows(key)
    return are_whole and has_vector_rows(value) and has_vector_rows(out)


@jit
def _shares(ctx: Context, programs: int, tiles: int, out: View, may_share: bool) -> Shares:
    most = min(_PROGRAMS_WANTED // programs, tiles // _FEWEST_TILES_IN_A_SHARE, MOST_SHARES)
    if most < 2 or not may_share:
        return Shares(array_at(0, 0, np.float32), np.int32(1), np.int32(tiles))
    each = blocks_of(tiles, most)
    count, rows = blocks_of(tiles, each), out.batches * out.heads * out.rows
    states = device_scratch(ctx, rows * count * (out.columns + 2), np.float32)
    return Shares(states, np.int32(count), np.int32(each))


@jit
def _attend(
    ctx: Context, problem: Problem, mask: Tensor | None, bias: Tensor | None, is_whole: bool
) -> None:
    query, key, value, _, _, out, masking = problem
    heads, largest = out.heads, max(out.heads * out.rows, value.rows, key.columns, value.columns)
    require(largest < 2**30, "on a GPU, attention cannot have a size of {}", largest)
    widest = max(key.row_stride, value.row_stride)
    require(widest < 2**24, "on a GPU, attention cannot have {} features", widest)
    is_fast = _suits_tensor_cores(ctx, problem)
    is_tall = is_fast and out.rows > SHORT_TILE
    group = 1 if is_tall or key.heads != value.heads else heads // key.heads
    sizes = Sizes(
        np.int32(heads),
        np.int32(group),
        np.int32(out.rows),
        np.int32(value.rows),
        np.int32(key.columns),
        np.int32(value.columns),
    )
    height = TALL_TILE if is_tall else SHORT_TILE
    flags = if_any_given((mask,), planes_of, (problem.mask, heads))
    offsets = if_any_given((bias,), planes_of, (problem.bias, heads))
    survey = if_any_given(
        (mask, bias), surveyed, (ctx, problem, flags, offsets, sizes, height, is_whole)
    )

    across = blocks_of(out.columns, _NARROW)
    programs = out.batches * (heads // group) * blocks_of(group * out.rows, height)
    programs *= 1 if is_fast else across
    tiles = blocks_of(value.rows, keys_in_tile(out.data.itemsize))
    shares = _shares(ctx, programs, tiles, out, not is_tall)
    result, values = planes_of(out, heads), planes_of(value, heads)
    operands = planes_of(query, heads), planes_of(key, heads), values
    form = 1 + 2 * is_tall + (max(key.columns, value.columns) > _NARROW) if is_fast else 0
    arguments = (result, operands, flags, offsets, masking, sizes, survey, shares)
    _launch_attention(ctx, programs * shares.in_a_row, arguments, form)
    if shares.in_a_row > 1:
        rows = out.batches * heads * out.rows
        _launch_joining(ctx, rows * across, (result, values, masking, sizes, shares))


@compiled
@reads_on_host("spans")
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
        ctx, (query, key, value), flags, offsets, spans is not None, heads, kv_heads, merge_heads
    )
    out = output(ctx, 0, layout.shape, query.data.dtype)
    if out.size == 0:
        return
    whole = problem_of(layout, out, masking_of(scale, fill, invert, fills, zeroes))
    if spans is None:
        _attend(ctx, whole, mask, bias, True)
    else:
        starts = sequence_offsets(ctx, whole, spans, first_query != 0)
        for batch in range(starts.size):
            sequence = sequence_of(whole, spans.data, starts, batch, first_query != 0)
            _attend(ctx, sequence, mask, bias, False)

"""Checking the inputs of MaskedAttention, and describing them all in one way."""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_attention.definition import check_groups, check_layout
from opwright.ops.builtin.masked_attention.packed import check_packing
from opwright.ops.builtin.masked_softmax.cpu_masking import Masking
from opwright.ops.kernel import Context, Tensor, jit, require, scratch
from opwright.ops.kernel.broadcast import broadcast_shape, size_from_end

jit(check_groups)
jit(check_layout)
jit(check_packing)


class View(NamedTuple):
    """A tensor as [batch, head, row, column]. An axis of size 1 has stride 0, so it broadcasts."""

    data: Array
    batches: int
    heads: int
    rows: int
    columns: int
    batch_stride: int
    head_stride: int
    row_stride: int


class Problem(NamedTuple):
    query: View
    key: View
    value: View
    mask: View
    bias: View
    out: View
    masking: Masking


class Layout(NamedTuple):
    """The checked inputs, and the result that they call for."""

    query: View
    key: View
    value: View
    mask: View
    bias: View
    shape: Array
    merged_heads: int
    """How many heads lie side by side in the result's last axis, or 0."""


@jit
def view_of(tensor: Tensor, heads_side_by_side: int) -> View:
    """With `heads_side_by_side`, the tensor is [batch, row, head * column]."""
    shape = tensor.shape
    columns, rows = size_from_end(shape, 0), size_from_end(shape, 1)
    heads, batches = size_from_end(shape, 2), size_from_end(shape, 3)
    head_stride, row_stride = rows * columns, columns
    if heads_side_by_side:
        batches, heads = heads, heads_side_by_side
        head_stride = columns = columns // heads
    batch_stride = heads * rows * columns
    return View(
        tensor.data,
        batches,
        heads,
        rows,
        columns,
        batch_stride * (batches > 1),
        head_stride * (heads > 1),
        row_stride * (rows > 1),
    )


@jit
def _operand_view(tensor: Tensor, heads: int) -> View:
    check_layout(tensor.shape.size, size_from_end(tensor.shape, 0), heads)
    return view_of(tensor, heads if tensor.shape.size == 3 else 0)


@jit
def start_of(view: View, out: View, batch: int, head: int) -> int:
    """Where the part of `view` begins that one head of the output uses."""
    return batch * view.batch_stride + head * view.heads // out.heads * view.head_stride


@jit
def _widened(ctx: Context, shape: Array, sizes: tuple[int, int, int, int]) -> Array:
    other = scratch(ctx, 4, np.int64)
    for axis in range(4):
        other[axis] = sizes[axis]
    return broadcast_shape(ctx, shape, other)


@jit
def _scores_shape(
    ctx: Context, query: View, key: View, value: View, mask_shape: Array, bias_shape: Array
) -> Array:
    """[batch, head, query, key]."""
    require(
        query.columns == key.columns,
        "query heads have size {}, but key heads have size {}",
        query.columns,
        key.columns,
    )
    key_heads, value_heads = key.heads, value.heads
    if query.heads != 1:
        check_groups(query.heads, key_heads)
        check_groups(query.heads, value_heads)
        key_heads = value_heads = 1
    shape = broadcast_shape(ctx, mask_shape, bias_shape)
    require(shape.size <= 4, "mask and bias may have rank 4 at most, not {}", shape.size)
    shape = _widened(ctx, shape, (query.batches, query.heads, query.rows, 1))
    shape = _widened(ctx, shape, (key.batches, key_heads, 1, key.rows))
    require(shape[3] == value.rows, "there are {} keys, but {} values", shape[3], value.rows)
    return _widened(ctx, shape, (value.batches, value_heads, 1, 1))


@jit
def lay_out(
    ctx: Context,
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor,
    bias: Tensor,
    is_packed: bool,
    heads: int,
    kv_heads: int,
    merge_heads: int,
) -> Layout:
    query, key, value = operands
    queries = _operand_view(query, heads)
    keys, values = _operand_view(key, kv_heads), _operand_view(value, kv_heads)
    mask_shape, bias_shape = mask.shape, bias.shape
    if is_packed:
        ranks = (query.shape.size, key.shape.size, value.shape.size)
        check_packing(ranks, (queries.batches, keys.batches, values.batches), merge_heads)
        require(max(mask_shape.size, bias_shape.size) <= 4, "mask and bias have rank 4 at most")
        mask_shape, bias_shape = mask_shape[:0], bias_shape[:0]
    shape = _scores_shape(ctx, queries, keys, values, mask_shape, bias_shape)
    merged_heads = shape[1] if merge_heads else 0
    shape[3] = values.columns
    if merge_heads:
        shape[1], shape[2] = shape[2], merged_heads * values.columns
        shape = shape[:3]
    return Layout(queries, keys, values, view_of(mask, 0), view_of(bias, 0), shape, merged_heads)


@jit
def problem_of(layout: Layout, out: Any, masking: Masking) -> Problem:
    """`out` is the result's buffer, on the CPU or on a GPU."""
    query, key, value, mask, bias, shape, merged_heads = layout
    result = view_of(Tensor(out, shape), merged_heads)
    return Problem(query, key, value, mask, bias, result, masking)

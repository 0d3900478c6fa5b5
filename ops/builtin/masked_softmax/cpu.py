"""The MaskedSoftmax kernel: each row is read once, worked on in the nearest cache, written once."""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_softmax.cpu_masking import Masking, Row, masking_of, softmax_row
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, require, scratch, simd
from opwright.ops.kernel.broadcast import (
    Expansion,
    broadcast_shape,
    plan_expansion,
    size_from_end,
    source_indices,
)
from opwright.ops.kernel.memory import STREAMING_BYTES, copy_streaming, task_bytes
from opwright.ops.kernel.simd_math import LANES
from opwright.ops.kernel.tensors import or_empty

# Rows gather in a block this large before they are streamed out in whole, aligned cache lines.
_BLOCK = 2048


class _Rows(NamedTuple):
    data: Array
    length: int
    expansion: Expansion


@jit
def _rows_of(ctx: Context, tensor: Tensor, shape: Array) -> _Rows:
    expansion = plan_expansion(ctx, tensor.shape[:-1], shape[:-1])
    return _Rows(tensor.data, size_from_end(tensor.shape, 0), expansion)


@jit
def _row_numbers(ctx: Context, rows: _Rows, first: int, count: int) -> Array:
    numbers = scratch(ctx, count, np.int64)
    source_indices(numbers, rows.expansion, first)
    return numbers


@jit
def _row(rows: _Rows, number: int) -> Row:
    return Row(rows.data, number * rows.length, int(rows.length > 1))


@jit
def _softmax_rows(
    ctx: Context,
    task: int,
    rows_per_task: int,
    out: Array,
    length: int,
    masking: Masking,
    x: _Rows,
    mask: _Rows,
    bias: _Rows,
) -> None:
    first = task * rows_per_task
    count = min(rows_per_task, out.size // length - first)
    x_rows = _row_numbers(ctx, x, first, count)
    mask_rows = _row_numbers(ctx, mask, first, count)
    bias_rows = _row_numbers(ctx, bias, first, count)
    work = scratch(ctx, length + LANES, np.float32)
    streams = out.nbytes >= STREAMING_BYTES
    target = scratch(ctx, _BLOCK + length, out.dtype) if streams else out[first * length :]
    written, flushed = 0, first * length
    for row in range(count):
        softmax_row(
            target,
            written,
            length,
            work,
            masking,
            _row(x, x_rows[row]),
            _row(mask, mask_rows[row]),
            _row(bias, bias_rows[row]),
        )
        written += length
        if streams and (written >= _BLOCK or row == count - 1):
            copy_streaming(out, flushed, target, 0, written)
            written, flushed = 0, flushed + written
    if streams:
        simd.fence()


@jit
def result_shape(ctx: Context, x: Tensor, mask: Tensor, bias: Tensor) -> Array:
    shape = broadcast_shape(ctx, broadcast_shape(ctx, x.shape, mask.shape), bias.shape)
    require(shape.size > 0, "a softmax needs at least one axis")
    return shape


@jit
def masked_softmax(
    ctx: Context,
    x: Tensor,
    scale: Any,
    fill: Any,
    mask: Tensor | None,
    bias: Tensor | None,
    invert: int,
    fills: int,
    zeroes: int,
) -> None:
    masking = masking_of(scale, fill, invert, fills, zeroes)
    flags, offsets = or_empty(ctx, mask, np.bool_), or_empty(ctx, bias, np.float32)
    shape = result_shape(ctx, x, flags, offsets)
    out = output(ctx, 0, shape, x.data.dtype)
    if out.size == 0:
        return
    length = shape[-1]
    # A softmax costs several times as much as a copy, so its tasks may be a quarter of the size.
    rows_per_task = max(task_bytes(4 * out.nbytes) // (4 * length * out.itemsize), 1)
    inputs = (_rows_of(ctx, x, shape), _rows_of(ctx, flags, shape), _rows_of(ctx, offsets, shape))
    parallel_for(
        ctx,
        _softmax_rows,
        (out.size // length + rows_per_task - 1) // rows_per_task,
        (rows_per_task, out, length, masking) + inputs,  # noqa: RUF005
    )

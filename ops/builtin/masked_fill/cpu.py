"""The MaskedFill kernel.

The output is cut into flat, aligned blocks whatever the shapes are. A broadcast mask is first
spelled out for the block, in the nearest cache, so one vector loop serves every case.
"""

from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.kernel import Context, Tensor, jit, output, parallel_for, scratch, simd
from opwright.ops.kernel.broadcast import Expansion, broadcast_shape, expand, plan_expansion
from opwright.ops.kernel.memory import STREAMING_BYTES, is_aligned, task_bytes
from opwright.ops.kernel.native import address_of
from opwright.ops.kernel.simd import VECTOR_BYTES

_BLOCK = 4096


@jit
def _blend(out: Array, x: Array, mask: Array, value: Any, invert: bool, streams: bool) -> None:
    lanes = simd.lanes_of(out)
    filled = simd.splat(value, lanes)
    is_in_place = address_of(out) == address_of(x)
    whole = out.size - out.size % VECTOR_BYTES
    for group in range(0, whole, VECTOR_BYTES):
        if is_in_place and not simd.any_lane(simd.load(mask, group, VECTOR_BYTES) ^ invert):
            continue
        # A wholly masked group reads x too: skipping those reads is slower on large tensors.
        for part in range(VECTOR_BYTES // lanes):
            index = group + part * lanes
            is_masked = simd.load(mask, index, lanes) ^ invert
            result = simd.select(is_masked, filled, simd.load(x, index, lanes))
            if streams:
                simd.stream(out, index, result)
            else:
                simd.store(out, index, result)
    for index in range(whole, out.size):
        out[index] = value if mask[index] != invert else x[index]


@jit
def _fill_range(
    ctx: Context,
    task: int,
    task_size: int,
    out: Array,
    x: Array,
    x_expansion: Expansion,
    mask: Array,
    mask_expansion: Expansion,
    value: Any,
    invert: bool,
) -> None:
    streams = out.nbytes >= STREAMING_BYTES and is_aligned(out, 0)
    streams = streams and x.size == out.size and address_of(x) != address_of(out)
    spelled_out = scratch(ctx, min(_BLOCK, out.size), np.bool_)
    for start in range(task * task_size, min((task + 1) * task_size, out.size), _BLOCK):
        stop = min(start + _BLOCK, out.size)
        out_block, x_block, mask_block = out[start:stop], x[start:stop], mask[start:stop]
        if x.size != out.size:
            x_block = out_block
            expand(x_block, x, x_expansion, start)
        if mask.size != out.size:
            mask_block = spelled_out[: stop - start]
            expand(mask_block, mask, mask_expansion, start)
        _blend(out_block, x_block, mask_block, value, invert, streams)
    if streams:
        simd.fence()


@jit
def masked_fill(ctx: Context, x: Tensor, mask: Tensor, value: Any, invert: int) -> None:
    shape = broadcast_shape(ctx, x.shape, mask.shape)
    out = output(ctx, 0, shape, x.data.dtype)
    task_size = task_bytes(out.nbytes) // (_BLOCK * out.itemsize) * _BLOCK
    x_expansion = plan_expansion(ctx, x.shape, shape)
    mask_expansion = plan_expansion(ctx, mask.shape, shape)
    parallel_for(
        ctx,
        _fill_range,
        (out.size + task_size - 1) // task_size,
        (task_size, out, x.data, x_expansion, mask.data, mask_expansion, value, invert != 0),
    )

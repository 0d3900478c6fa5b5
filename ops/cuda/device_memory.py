"""A compiled host function's view of its session: the stream, the settings and device memory.

Device memory comes as arrays, which may be sliced and passed to a launch, but never indexed.
"""

from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.cuda.driver_calls import driver_function
from opwright.ops.kernel import Context, jit, require, scratch
from opwright.ops.kernel.native import address_of, array_at
from opwright.ops.kernel.scope import when_done
from opwright.ops.kernel.tensors import call, fetch, locate_output
from opwright.ops.machine.abi import CUDA_RESOURCES_VERSION, USE_TF32, Slot

_copy_to_host = driver_function("cuMemcpyDtoHAsync_v2")
_wait_for = driver_function("cuStreamSynchronize")


@jit
def stream_of(ctx: Context) -> int:
    return int(fetch(ctx, Slot.KernelContext_GetGPUComputeStream, (ctx.handle,)))


@jit
def allows_tf32(ctx: Context) -> bool:
    """The provider's `use_tf32`. Older versions of onnxruntime answer with a status for 0."""
    setting = scratch(ctx, 1, np.int64)
    arguments = (ctx.handle, CUDA_RESOURCES_VERSION, USE_TF32, address_of(setting))
    status = call(ctx, Slot.KernelContext_GetResource, arguments)
    if status:
        call(ctx, Slot.ReleaseStatus, (status,))
        return False
    return bool(setting[0])


@jit
def device_scratch(ctx: Context, count: int, dtype: Any) -> Array:
    """Uninitialised memory for this run's launches, on the device that holds the first input."""
    require(0 <= count < 2**56, "cannot allocate {} elements", count)
    size = max(count, 1) * array_at(0, 0, dtype).itemsize
    first_input = fetch(ctx, Slot.KernelContext_GetInput, (ctx.handle, 0))
    memory = fetch(ctx, Slot.GetTensorMemoryInfo, (first_input,))
    allocator = fetch(ctx, Slot.KernelContext_GetAllocator, (ctx.handle, memory))
    when_done(ctx, Slot.ReleaseAllocator, allocator, 0)
    # The arena ties this block to our stream, so it may be freed while launches are queued.
    address = fetch(ctx, Slot.KernelContext_GetScratchBuffer, (ctx.handle, memory, size))
    when_done(ctx, Slot.AllocatorFree, allocator, address)
    return array_at(address, count, dtype)


@jit
def output(ctx: Context, index: int, shape: Any, dtype: Any) -> Array:
    """Allocate an output on the device, given its shape, and return it flat."""
    is_wanted, address, count = locate_output(ctx, index, shape)
    return array_at(address, count, dtype) if is_wanted else device_scratch(ctx, count, dtype)


@jit
def read(ctx: Context, data: Array) -> Array:
    """Wait for the device and copy to the host, which rules out CUDA graph capture."""
    copy, stream = scratch(ctx, data.size, data.dtype), stream_of(ctx)
    _copy_to_host((address_of(copy), address_of(data), data.nbytes, stream))
    _wait_for((stream,))
    return copy

"""Running a host function as a node of CUDAExecutionProvider, on its stream and its buffers."""

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opwright.models.dtypes import Array, DType
from opwright.models.providers import CUDA_PROVIDER
from opwright.ops.bridge import kernel_cache
from opwright.ops.bridge.c_api import Api
from opwright.ops.bridge.nodes import CPU, Provider
from opwright.ops.bridge.python_nodes import Compute, as_address
from opwright.ops.cuda.hosts import host_inputs, is_compiled
from opwright.ops.cuda.python_host import Buffer, Context, run_kernel
from opwright.ops.cuda.python_stream import Stream
from opwright.ops.machine.abi import Slot
from opwright.ops.machine.cuda_availability import cards
from opwright.ops.record import NUM_OUTPUTS, Binding, Op
from opwright.ops.shapes import require


class _SessionContext(Context):
    def __init__(
        self, api: Api, handle: int, output_types: Sequence[DType], cleanup: contextlib.ExitStack
    ) -> None:
        stream = api.fetch(Slot.KernelContext_GetGPUComputeStream, handle)
        super().__init__(Stream(stream))
        self._api, self._handle, self._cleanup = api, handle, cleanup
        self._output_types = output_types
        self._missing_outputs = set(range(len(output_types)))
        self._device_value = 0

    def input(self, index: int, dtype: DType, on_host: bool) -> Buffer | Array:
        api = self._api
        value = api.fetch(Slot.KernelContext_GetInput, self._handle, index)
        info = api.fetch(Slot.GetTensorTypeAndShape, value)
        self._cleanup.callback(api.raw, Slot.ReleaseTensorTypeAndShapeInfo, info)
        buffer = Buffer(api.fetch(Slot.GetTensorMutableData, value), api.dimensions(info), dtype)
        if on_host:
            data = ctypes.string_at(buffer.address, buffer.size * dtype.itemsize)
            return np.frombuffer(data, dtype).reshape(buffer.shape)
        self._device_value = value
        return buffer

    def output(self, index: int, shape: Sequence[Any]) -> Buffer:
        require(0 <= index < len(self._output_types), "there is no output {}", index)
        sizes, dtype = (ctypes.c_int64 * len(shape))(*shape), self._output_types[index]
        self._missing_outputs.discard(index)
        api = self._api
        if value := api.fetch(Slot.KernelContext_GetOutput, self._handle, index, sizes, len(sizes)):
            self._device_value = value
            address = api.fetch(Slot.GetTensorMutableData, value)
        else:  # the node leaves this output out
            address = self.scratch(int(np.prod(shape)), dtype).address
        return Buffer(address, tuple(sizes), dtype)

    def scratch(self, count: int, dtype: DType) -> Buffer:
        require(self._device_value, "with no input on the device, allocate an output first")
        api, size = self._api, max(int(count), 1) * np.dtype(dtype).itemsize
        memory = api.fetch(Slot.GetTensorMemoryInfo, self._device_value)
        allocator = api.fetch(Slot.KernelContext_GetAllocator, self._handle, memory)
        self._cleanup.callback(api.raw, Slot.ReleaseAllocator, allocator)
        # The arena ties this block to our stream, so it may be freed while launches are queued.
        address = api.fetch(Slot.KernelContext_GetScratchBuffer, self._handle, memory, size)
        self._cleanup.callback(api.call, Slot.AllocatorFree, allocator, address)
        return Buffer(address, (int(count),), np.dtype(dtype))

    def check_outputs(self) -> None:
        if self._missing_outputs:
            raise ValueError(f"the kernel did not allocate output {min(self._missing_outputs)}")


@as_address
def _python_address(
    api: Api, op: Op, binding: Binding, present: tuple[bool, ...], keywords: Mapping[str, Any]
) -> Compute:
    output_types = op.output_types(binding, keywords.get(NUM_OUTPUTS, len(op.outputs)))
    on_host = host_inputs(op)

    def compute(_state: int, handle: int) -> int:
        try:
            with contextlib.ExitStack() as cleanup:
                ctx = _SessionContext(api, handle, output_types, cleanup)
                inputs = [
                    ctx.input(index, each.dtype(binding), each.name in on_host) if given else None
                    for index, (each, given) in enumerate(zip(op.inputs, present, strict=True))
                ]
                run_kernel(op, ctx, inputs, keywords)
                ctx.check_outputs()
        except BaseException as error:  # ctypes would print it and report success
            return api.status(str(error) or repr(error))
        return 0

    return compute


def _address(
    api: Api, op: Op, binding: Binding, present: tuple[bool, ...], keywords: Mapping[str, Any]
) -> int:
    if is_compiled(op):
        return kernel_cache.address(op, binding, present, keywords, cards())
    return _python_address(api, op, binding, present, keywords)


CUDA = Provider(CUDA_PROVIDER, lambda op: op.cuda is not None, host_inputs, _address)
# onnxruntime prefers a kernel on the CPU to a stored body that could run on the GPU.
CPU_BESIDE_CUDA = CPU._replace(
    has_kernel=lambda op: op.cuda is not None or op.decompose is None, if_on_cuda=lambda op: None
)

"""Running a node's CUDA kernel on anyone's buffers, by playing onnxruntime's part of its C API."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from opwright.models.dtypes import Array, DType
from opwright.models.errors import RunError
from opwright.ops.bridge.c_api import api_at, callback, keep
from opwright.ops.bridge.cuda_nodes import CUDA
from opwright.ops.bridge.table import element_type
from opwright.ops.machine.abi import USE_TF32, Failure, Slot, State
from opwright.ops.record import NUM_OUTPUTS, Op, Sample


class Memory(Protocol):
    def upload(self, data: Array) -> int:
        """The address of a copy of these bytes on the device."""

    def allocate(self, size: int) -> int: ...

    def scratch(self, size: int) -> int:
        """Aligned, as all that onnxruntime allocates is."""

    def download(self, address: int, size: int) -> bytes: ...


class _Tensor(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: DType


def _word_at(address: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address)


class DirectNode:
    """One sample of an op. Each call runs it, and outputs keep their places from run to run."""

    def __init__(self, op: Op, sample: Sample, memory: Memory, uses_tf32: bool = False) -> None:
        inputs = op.padded(sample.inputs)
        binding = op.bind([None if data is None else data.dtype for data in inputs])
        count = sample.attributes.get(NUM_OUTPUTS, len(op.outputs))
        keywords = op.keywords(sample.attributes, count)
        self.memory, self.uses_tf32, self.stream = memory, uses_tf32, 0
        self.unreleased = 0
        self._output_types = op.output_types(binding, count)
        self._kept = [np.asarray(0 if data is None else data, order="C") for data in inputs]
        on_host = CUDA.host_inputs(op)
        # A value's handle is its position here, plus 1.
        self._tensors: dict[int, _Tensor] = {
            index + 1: _Tensor(
                data.ctypes.data if operand.name in on_host else memory.upload(data),
                data.shape,
                data.dtype,
            )
            for index, (operand, data) in enumerate(zip(op.inputs, self._kept, strict=True))
        }
        present = tuple(data is not None for data in inputs)
        compute = CUDA.address(api_at(_api()), op, binding, present, keywords)
        self._compute = ctypes.CFUNCTYPE(*[ctypes.c_size_t] * 3)(compute)
        self._state = _state(op.kernel_attributes(keywords))

    def __call__(self) -> None:
        _running[:] = [self]
        if status := self._compute(self._state.ctypes.data, 1):
            raise RunError(ctypes.string_at(status).decode())

    def result(self, index: int) -> Array:
        address, shape, dtype = self._tensors[self._output(index)]
        data = self.memory.download(address, math.prod(shape) * dtype.itemsize)
        return np.frombuffer(data, dtype).reshape(shape)

    def results(self) -> list[Array]:
        return list(map(self.result, range(len(self._output_types))))

    def _output(self, index: int) -> int:
        return len(self._kept) + 1 + index

    def answer(self, slot: Slot, arguments: Sequence[int]) -> int | None:
        """The word that the function's last parameter receives, if it has such a parameter."""
        first, second, third, fourth = arguments[:4]
        match slot:
            case Slot.KernelContext_GetInput:
                return second + 1
            case Slot.KernelContext_GetOutput:
                shape = tuple(_word_at(third + 8 * axis).value for axis in range(fourth))
                if (handle := self._output(second)) not in self._tensors:
                    dtype = self._output_types[second]
                    address = self.memory.allocate(math.prod(shape) * dtype.itemsize)
                    self._tensors[handle] = _Tensor(address, shape, dtype)
                return handle
            case Slot.GetTensorMutableData:
                return self._tensors[first].address
            case Slot.GetDimensionsCount:
                return len(self._tensors[first].shape)
            case Slot.GetDimensions:
                for axis, size in enumerate(self._tensors[first].shape):
                    _word_at(second + 8 * axis).value = size
            case Slot.KernelContext_GetGPUComputeStream:
                return self.stream
            case Slot.KernelContext_GetResource:
                return int(self.uses_tf32 and third == USE_TF32)
            case Slot.GetTensorMemoryInfo:
                return first
            case Slot.GetTensorTypeAndShape | Slot.KernelContext_GetAllocator:
                self.unreleased += 1
                return first
            case Slot.KernelContext_GetScratchBuffer:
                self.unreleased += 1
                return self.memory.scratch(third)
            case Slot.ReleaseTensorTypeAndShapeInfo | Slot.ReleaseAllocator | Slot.AllocatorFree:
                self.unreleased -= 1
        return None


_running: list[DirectNode] = []
# The position of the parameter that receives the result, where that is not the second.
_RECEIVERS = {
    Slot.KernelContext_GetInput: 2,
    Slot.KernelContext_GetAllocator: 2,
    Slot.KernelContext_GetResource: 3,
    Slot.KernelContext_GetScratchBuffer: 3,
    Slot.KernelContext_GetOutput: 4,
}


def _status(text: int) -> int:
    """Here a status is just its text."""
    return keep(ctypes.create_string_buffer(ctypes.string_at(text)))


def _serve(slot: Slot, *arguments: int) -> int:
    if slot is Slot.CreateStatus:
        return _status(arguments[1])
    if (result := _running[0].answer(slot, arguments)) is not None:
        _word_at(arguments[_RECEIVERS.get(slot, 1)]).value = result
    return 0


@functools.cache
def _api() -> int:
    table = (ctypes.c_size_t * (max(Slot) + 1))()
    for slot in Slot:
        table[slot] = callback(functools.partial(_serve, slot), 5)
    return keep(table)


@functools.cache
def _reporter() -> int:
    def report(api: int, failure: int) -> int:
        payload, kind = _word_at(failure).value, ctypes.c_int32.from_address(failure + 8).value
        return payload if kind == Failure.ORT_STATUS else _status(payload)

    return callback(report, 2)


def _state(attributes: Sequence[tuple[Any, Any]]) -> Array:
    """As shim.c lays it out. Strings are compiled in."""
    words = [0] * (State.ATTRIBUTES + 2 * len(attributes))
    words[State.API], words[State.REPORT] = _api(), _reporter()
    for index, (kind, value) in enumerate(attributes):
        numbers: Any = (
            [] if kind == "str" else np.array(value, element_type(kind)).ravel().view(np.int64)
        )
        place = State.ATTRIBUTES + 2 * index
        words[place : place + 2] = len(words), len(numbers)
        words.extend(numbers)
    return np.array(words, np.int64)


def runner(
    memory: Callable[[], Memory], uses_tf32: bool = False
) -> Callable[[Op, Sample], list[Array]]:
    def run(op: Op, sample: Sample) -> list[Array]:
        node = DirectNode(op, sample, memory(), uses_tf32)
        try:
            node()
        finally:
            if node.unreleased:
                raise RunError(
                    f"{op.name} left {node.unreleased} of onnxruntime's objects unreleased"
                )
        return node.results()

    return run

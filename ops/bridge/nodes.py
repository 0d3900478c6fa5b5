"""What each node of a session gets: its kernel, its attributes and a way to report a failure."""

import ctypes
import functools
import pickle
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from opwright.models.providers import CPU_PROVIDER
from opwright.ops.bridge import numpy_kernels
from opwright.ops.bridge.c_api import Api, callback, libc
from opwright.ops.machine.abi import Failure, Slot, State
from opwright.ops.record import Binding, Op

_DISPATCHER = """
define ptr @dispatch(ptr %state, ptr %context) {
  %compute = load ptr, ptr %state
  %status = tail call ptr %compute(ptr %state, ptr %context)
  ret ptr %status
}
"""


@functools.cache
def dispatcher() -> int:
    """A native function that jumps to the kernel named by a node's state."""
    from opwright.ops.machine import machine_code

    return machine_code.load(machine_code.assemble(_DISPATCHER, "dispatch"), "dispatch")


def cpu_address(
    api: Api, op: Op, binding: Binding, present: tuple[bool, ...], keywords: Mapping[str, Any]
) -> int:
    if op.cpu is None:
        return numpy_kernels.address(api, op, binding, present, keywords)
    from opwright.ops.bridge import kernel_cache  # imports LLVM

    return kernel_cache.address(op, binding, present, keywords)


class Provider(NamedTuple):
    """An execution provider, and how ops run on it."""

    name: str
    has_kernel: Callable[[Op], bool]
    host_inputs: Callable[[Op], Collection[str]]
    """The inputs to keep in the CPU's memory, on a provider that has memory of its own."""
    address: Callable[[Api, Op, Binding, tuple[bool, ...], Mapping[str, Any]], int]
    """Gives a node's `State.COMPUTE`."""


CPU = Provider(CPU_PROVIDER, lambda op: True, lambda op: (), cpu_address)


def create_state(api: Api, provider: Provider, op: Op, binding: Binding, info: int) -> int:
    """Compile or load the node's kernel, and return its `State`, which `free` releases."""
    given = {attribute.name: api.attribute(info, attribute) for attribute in op.attributes}
    keywords = op.keywords(given, api.fetch(Slot.KernelInfo_GetOutputCount, info))
    count = api.fetch(Slot.KernelInfo_GetInputCount, info)
    present = tuple(
        index < count and api.fetch_array(Slot.KernelInfo_GetInputName, "u1", info, index).size > 1
        for index in range(len(op.inputs))
    )
    compute = provider.address(api, op, binding, present, keywords)
    header = {State.COMPUTE: compute, State.API: api.address, State.REPORT: _reporter(api)}
    words = np.array([header[State(index)] for index in range(State.ATTRIBUTES)], np.int64)
    data = words.tobytes() + _pack_attributes(op, keywords)
    state: int | None = libc.malloc(len(data))
    if state is None:
        raise MemoryError
    ctypes.memmove(state, data, len(data))
    return state


def _pack_attributes(op: Op, keywords: Mapping[str, Any]) -> bytes:
    places, values = [], b""
    for kind, value in op.kernel_attributes(keywords):
        # Strings are compiled into the kernel.
        array = np.array([] if kind == "str" else value, "f8" if "float" in kind else "i8")
        places += [State.ATTRIBUTES + 2 * len(keywords) + len(values) // 8, array.size]
        values += array.tobytes()
    return np.array(places, np.int64).tobytes() + values


class _FailureRecord(ctypes.Structure):
    _fields_ = (("payload", ctypes.c_void_p), ("length", ctypes.c_int32))


@functools.cache
def _reporter(api: Api) -> int:
    def report(address: int) -> int:
        failure = _FailureRecord.from_address(address)
        if failure.length >= 0:
            return api.status(_exception_text(ctypes.string_at(failure.payload, failure.length)))
        status: int = failure.payload
        if failure.length == Failure.TEXT:
            status = api.status(ctypes.string_at(failure.payload).decode(errors="replace"))
        libc.free(address)
        return status

    return callback(report, 1)


@functools.cache
def _exception_text(pickled: bytes) -> str:
    """Numba stores each `raise` in the kernel's own code, as a pickle."""
    try:
        kind, arguments, _place = pickle.loads(pickled)
        return f"{kind.__name__}: {kind(*arguments or ())}"
    except Exception:  # such as a class that was local to a function
        return "the kernel raised an exception"

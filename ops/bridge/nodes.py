"""Providing a node's kernel when a session in this process asks for it."""

import ctypes
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from opwright.models.providers import CPU_PROVIDER
from opwright.ops.bridge import numpy_kernels
from opwright.ops.bridge.c_api import Api, api_at, callback
from opwright.ops.bridge.table import element_type, refusal_on_cuda
from opwright.ops.machine.abi import State
from opwright.ops.record import NUM_OUTPUTS, Attribute, Binding, Op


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
    if_on_cuda: Callable[[Op], str | None] = lambda op: None
    """The error with which the op's nodes refuse to run in a session that has CUDA."""


def _if_on_cuda(op: Op) -> str | None:
    return refusal_on_cuda(op, "call opwright.register(options, cuda=True), on new options")


CPU = Provider(CPU_PROVIDER, lambda op: True, lambda op: (), cpu_address, _if_on_cuda)


def kernel_provider(provider: Provider, op: Op, binding: Binding) -> int:
    """The address of a signature's `provide_kernel`."""
    return callback(functools.partial(_provide, provider, op, binding), 3)


def _provide(
    provider: Provider, op: Op, binding: Binding, state: int, present_inputs: int, result: int
) -> int:
    api = api_at(_word(state, State.API))
    try:
        present = tuple(flag == "1" for flag in ctypes.string_at(present_inputs).decode())
        compute = provider.address(api, op, binding, present, _keywords(op, state))
        ctypes.c_void_p.from_address(result).value = compute
    except BaseException as error:  # ctypes would print it and report success
        return api.status(f"{op.name}: {str(error) or repr(error)}")
    return 0


def _word(state: int, index: int) -> int:
    return ctypes.c_int64.from_address(state + 8 * index).value


def _keywords(op: Op, state: int) -> dict[str, Any]:
    """The attributes that the shim has checked and put in the node's state."""
    attributes = [*op.attributes, *[Attribute(NUM_OUTPUTS, "int")] * op.is_variadic]
    return {each.name: _value(each, state, index) for index, each in enumerate(attributes)}


def _value(attribute: Attribute, state: int, index: int) -> Any:
    place, count = (_word(state, State.ATTRIBUTES + 2 * index + field) for field in (0, 1))
    if attribute.choices:
        return attribute.choices[_word(state, place)]
    dtype = element_type(attribute.kind)
    data = ctypes.string_at(state + 8 * place, count * dtype.itemsize)
    if attribute.kind == "str":
        return data.decode()
    numbers = np.frombuffer(data, dtype).tolist()
    value = numbers if attribute.kind in ("ints", "floats") else numbers[0]
    # The default keeps the type that it was written with, such as a tuple or a bool.
    return attribute.default if np.array_equal(value, attribute.default) else value

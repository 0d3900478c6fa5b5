"""Calling onnxruntime's C API from Python."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_void_p
from typing import Any

from opwright.ops.machine.abi import Slot

_INVALID_ARGUMENT = 2

# onnxruntime holds these addresses for as long as any session lives.
_immortal: list[Any] = []


class OrtError(Exception):
    """A call returned a status."""


def keep(buffer: Any) -> int:
    """The address of a ctypes object that is never freed."""
    _immortal.append(buffer)
    return ctypes.addressof(buffer)


def callback(function: Callable[..., int | None], arity: int) -> int:
    """The address of a C function that takes `arity` words and returns one."""
    wrapper = CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * arity)(
        lambda *words: function(*words) or 0
    )
    _immortal.append(wrapper)
    return ctypes.cast(wrapper, c_void_p).value or 0


class Api:
    """The table of functions at `address`."""

    def __init__(self, address: int) -> None:
        self._table = ctypes.cast(address, ctypes.POINTER(c_void_p))

    def raw(self, slot: Slot, *arguments: Any) -> int:
        return int(_function(self._table[slot], len(arguments))(*arguments))

    def call(self, slot: Slot, *arguments: Any) -> None:
        if status := self.raw(slot, *arguments):
            message = ctypes.string_at(self.raw(Slot.GetErrorMessage, status))
            self.raw(Slot.ReleaseStatus, status)
            raise OrtError(message.decode(errors="replace"))

    def fetch(self, slot: Slot, *arguments: Any) -> int:
        """Call a function whose last parameter receives a word."""
        result = ctypes.c_int64()
        self.call(slot, *arguments, ctypes.byref(result))
        return result.value

    def status(self, message: str) -> int:
        return self.raw(Slot.CreateStatus, _INVALID_ARGUMENT, message.encode(errors="replace"))

    def dimensions(self, info: int) -> tuple[int, ...]:
        sizes = (ctypes.c_int64 * self.fetch(Slot.GetDimensionsCount, info))()
        self.call(Slot.GetDimensions, info, sizes, len(sizes))
        return tuple(sizes)


api_at = functools.cache(Api)


@functools.cache
def _function(address: int, arity: int) -> Any:
    return CFUNCTYPE(ctypes.c_size_t, *[c_void_p] * arity)(address)

"""Calling onnxruntime's C API from Python, while a session is being opened."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_void_p
from typing import Any

import numpy as np

from opwright.ops.machine.abi import Slot
from opwright.ops.record import Attribute

_INVALID_ARGUMENT = 2
libc = ctypes.CDLL(None)
libc.malloc.restype = c_void_p
libc.malloc.argtypes = [ctypes.c_size_t]
libc.free.argtypes = [c_void_p]

# onnxruntime holds these addresses for as long as any session lives.
_immortal: list[Any] = []


class OrtError(Exception):
    """A call returned a status."""


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0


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
    return address_of(wrapper)


class Api:
    """The table of functions at `address`."""

    def __init__(self, address: int) -> None:
        self.address = address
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

    def fetch_array(self, slot: Slot, dtype: Any, *arguments: Any) -> Any:
        """Call a function whose last parameters are a buffer and a pointer to its length."""
        length = ctypes.c_size_t()
        self.call(slot, *arguments, None, ctypes.byref(length))
        array = np.empty(length.value, dtype)
        self.call(slot, *arguments, array.ctypes.data, ctypes.byref(length))
        return array

    def status(self, message: str) -> int:
        return self.raw(Slot.CreateStatus, _INVALID_ARGUMENT, message.encode(errors="replace"))

    def dimensions(self, info: int) -> tuple[int, ...]:
        sizes = (ctypes.c_int64 * self.fetch(Slot.GetDimensionsCount, info))()
        self.call(Slot.GetDimensions, info, sizes, len(sizes))
        return tuple(sizes)

    def attribute(self, info: int, attribute: Attribute) -> Any:
        """The node's value for an attribute, or its default."""
        try:
            return self._read_attribute(info, attribute.name.encode(), attribute.kind)
        except OrtError:
            # Absent and mistyped look alike, and a default must not hide a mistyped value.
            for kind in ("int", "float", "str", "ints", "floats"):
                try:
                    self._read_attribute(info, attribute.name.encode(), kind)
                except OrtError:
                    continue
                raise ValueError(
                    f"the attribute {attribute.name} must be {attribute.kind}"
                ) from None
            return attribute.default

    def _read_attribute(self, info: int, name: bytes, kind: str) -> Any:
        match kind:
            case "int":
                return self.fetch(Slot.KernelInfoGetAttribute_int64, info, name)
            case "float":
                number = ctypes.c_float()
                self.call(Slot.KernelInfoGetAttribute_float, info, name, ctypes.byref(number))
                return number.value
            case "str":
                text = self.fetch_array(Slot.KernelInfoGetAttribute_string, np.uint8, info, name)
                return text[:-1].tobytes().decode()
            case "ints":
                slot, dtype = Slot.KernelInfoGetAttributeArray_int64, "int64"
            case _:
                slot, dtype = Slot.KernelInfoGetAttributeArray_float, "float32"
        return self.fetch_array(slot, dtype, info, name).tolist()


@functools.cache
def _function(address: int, arity: int) -> Any:
    return CFUNCTYPE(ctypes.c_size_t, *[c_void_p] * arity)(address)

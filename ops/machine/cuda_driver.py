"""Calling NVIDIA's driver library."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

from opwright.models.errors import RunError

LIBRARY = "libcuda.so.1"
MOST_PROGRAMS = 2**31 - 1
# The numbers of some attributes of a device, and of a function.
CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76
MAX_DYNAMIC_SHARED_BYTES = 8


class Driver:
    def __init__(self, library: Any) -> None:
        self._library = library
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: Any) -> None:
        """A bare int is passed as a C int, so wrap handles and sizes."""
        if code := getattr(self._library, name)(*arguments):
            text = c_char_p()
            is_unknown = self._library.cuGetErrorName(code, byref(text))
            cause = f"error {code}" if is_unknown else (text.value or b"").decode()
            raise RunError(f"{name} failed with {cause}")

    def number(self, name: str, *arguments: Any) -> int:
        """Call a function whose first parameter receives an int."""
        result = c_int()
        self.call(name, byref(result), *arguments)
        return result.value

    def handle(self, name: str, *arguments: Any) -> c_void_p:
        """Call a function whose first parameter receives a handle."""
        result = c_void_p()
        self.call(name, byref(result), *arguments)
        return result

    def capability(self, device: int) -> int:
        """Such as 86, for 8.6."""
        major, minor = (
            self.number("cuDeviceGetAttribute", each, device)
            for each in (CAPABILITY_MAJOR, CAPABILITY_MINOR)
        )
        return 10 * major + minor


@functools.cache
def system_driver() -> Driver:
    return Driver(ctypes.CDLL(LIBRARY))

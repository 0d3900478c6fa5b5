"""Laying out nested records as 64-bit words: in this process's memory, or as C source.

An integer is itself and None is 0. Anything else is a pointer: to a string with its terminator, to
bytes, to the fields of a tuple, or to the items of a list followed by 0.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

from opwright.ops.bridge.c_api import keep


@dataclass(frozen=True)
class Symbol:
    """The address of a function, which the linker fills in."""

    name: str


def _items(value: tuple[Any, ...] | list[Any]) -> list[Any]:
    return [*value, 0] if isinstance(value, list) else list(value)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


def in_memory(value: Any) -> int:
    """The word for `value`. What it points to is never freed."""
    if isinstance(value, int | None):
        return value or 0
    if isinstance(value, str | bytes):
        return keep(ctypes.create_string_buffer(_bytes(value)))
    words = list(map(in_memory, _items(value)))
    return keep((ctypes.c_int64 * len(words))(*words))


def as_c_source(variable: str, root: Any) -> str:
    """The definition of a pointer to `root`."""
    lines: dict[str, None] = {"#include <stdint.h>": None}
    arrays: dict[str, str] = {}

    def word(value: Any) -> str:
        if isinstance(value, int | None):
            return str(int(value or 0))
        if isinstance(value, str | bytes):
            return '(intptr_t)"{}"'.format("".join(f"\\{byte:03o}" for byte in _bytes(value)))
        if isinstance(value, Symbol):
            lines[f"void {value.name}(void);"] = None
            return f"(intptr_t){value.name}"
        contents = ", ".join(map(word, _items(value)))
        name = arrays.setdefault(contents, f"words{len(arrays)}")
        lines[f"static const intptr_t {name}[] = {{{contents}}};"] = None
        return f"(intptr_t){name}"

    definition = f"const void *{variable} = (const void *){word(root)};"
    return "\n".join([*lines, definition, ""])

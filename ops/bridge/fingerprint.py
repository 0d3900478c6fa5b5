"""A digest of everything that a kernel's machine code can depend on."""

import contextlib
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# Their versions are part of the cache's key.
_TOOLCHAIN = {"llvmlite", "ml_dtypes", "numba", "numpy", "triton", *sys.stdlib_module_names}
_PLAIN = (bool, int, float, complex, str, bytes, np.generic, np.dtype, type(None))


def fingerprint(kernel: Any) -> str:
    """Cover the kernel, all that it names, and the files in which those are written."""
    digest = hashlib.sha256()
    files: dict[str, None] = {}
    seen: dict[int, Any] = {}
    pending = [kernel]
    while pending:
        item = pending.pop()
        if isinstance(item, _PLAIN):
            digest.update(repr(item).encode())
        elif id(item) not in seen:
            seen[id(item)] = item
            pending += _parts(item, files)
    # Whole files, because the overloads that give a name its meaning sit beside it.
    for name in files:
        with contextlib.suppress(OSError):  # a notebook's cell has no file
            digest.update(Path(name).read_bytes())
    return digest.hexdigest()


def _parts(item: Any, files: dict[str, None]) -> Iterator[Any]:
    if isinstance(item, tuple | list):
        yield from item
    elif isinstance(item, dict):
        yield from item.items()
    elif isinstance(item, np.ndarray):
        yield from (item.dtype, item.shape, item.tobytes())
    elif isinstance(item, CodeType):
        yield from (item.co_code, item.co_names, item.co_consts)
    elif isinstance(item, frozenset):
        yield from sorted(item, key=repr)
    elif isinstance(item, FunctionType | type) and _in_toolchain(item.__module__):
        yield item.__qualname__
    elif isinstance(item, FunctionType):
        files[item.__code__.co_filename] = None
        yield from (item.__code__, item.__defaults__)
        yield from (cell.cell_contents for cell in item.__closure__ or ())
        yield from _named(item.__globals__, sorted(set(_names(item.__code__))), set())
    elif isinstance(item, type):
        with contextlib.suppress(OSError, TypeError):
            files[inspect.getfile(item)] = None
    elif hasattr(item, "arg_names"):  # a Triton kernel
        yield item.fn
    elif hasattr(item, "__wrapped__"):  # Numba's dispatchers and intrinsics
        yield item.__wrapped__


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _named(scope: dict[str, Any], names: list[str], entered: set[str]) -> Iterator[Any]:
    """What the names mean in a scope, and in the modules that they lead to."""
    for value in (scope[name] for name in names if name in scope):
        if not isinstance(value, ModuleType):
            yield value
        elif not _in_toolchain(value.__name__) and value.__name__ not in entered:
            yield from _named(vars(value), names, entered | {value.__name__})


def _in_toolchain(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _TOOLCHAIN

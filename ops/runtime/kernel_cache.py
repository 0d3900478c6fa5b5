"""Compiled kernels, kept in memory and on disk.

Numba's own cache sees edits only in a function's own file, and its index is not safe when
processes fill it together. Here a file's name covers all that went into it, its first bytes are
its checksum, and it appears whole or not at all.
"""

import contextlib
import hashlib
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs

from opwright.models import files
from opwright.models.errors import DefinitionError
from opwright.ops.kernel import entry
from opwright.ops.record import Binding, Op
from opwright.ops.runtime import machine_code
from opwright.ops.runtime.fingerprint import fingerprint

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_addresses: dict[tuple[Op, entry.Variant], int] = {}
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def folder() -> Path:
    return Path(os.environ.get("OPWRIGHT_CACHE_DIR") or platformdirs.user_cache_dir("opwright"))


def address(
    op: Op, binding: Binding, present: tuple[bool, ...], keywords: Mapping[str, Any]
) -> int:
    """The compute function for one node, compiled now if no cache has it."""
    variant = entry.Variant.of(op, binding, present, keywords)
    with _lock:
        if (op, variant) not in _addresses:
            try:
                _addresses[op, variant] = machine_code.load(_object_code(op, variant), entry.SYMBOL)
            except RuntimeError as error:
                raise DefinitionError(
                    f"its kernel calls something outside the C library: {error}"
                ) from error
        return _addresses[op, variant]


def _object_code(op: Op, variant: entry.Variant) -> bytes:
    kernel = op.cpu_kernel()
    toolchain = (numba.__version__, llvmlite.__version__, numba.config.BOUNDSCHECK)
    sources = fingerprint(kernel, entry.llvm_source, machine_code.assemble)
    key = hashlib.sha256(repr((variant, sources, toolchain, machine_code.host())).encode())
    path = folder() / f"{op.name}-{key.hexdigest()[:32]}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == _checksum(path, code):
            return code
    source, is_relocatable = entry.llvm_source(kernel, variant)
    code = machine_code.assemble(source, entry.SYMBOL)
    # A cache that cannot be written only costs the next process the same compilation.
    with contextlib.suppress(OSError):
        if is_relocatable:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.replacing(path) as scratch:
                scratch.write_bytes(_checksum(path, code) + code)
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()

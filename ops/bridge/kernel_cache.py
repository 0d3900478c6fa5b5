"""Compiled kernels, kept in memory and on disk.

Numba's own cache sees edits only in a function's own file, and its index is not safe when
processes fill it together. Here a file's name covers all that went into it, its first bytes are
its checksum, and it appears whole or not at all.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from opwright.models import files
from opwright.models.errors import DefinitionError
from opwright.ops.bridge.fingerprint import fingerprint
from opwright.ops.machine import machine_code
from opwright.ops.machine.abi import SYMBOL
from opwright.ops.machine.variants import Variant
from opwright.ops.record import Binding, Op

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_addresses: dict[tuple[Op, Variant], int] = {}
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
    variant = Variant.of(op, binding, present, keywords)
    with _lock:
        if (op, variant) not in _addresses:
            try:
                _addresses[op, variant] = machine_code.load(_object_code(op, variant), SYMBOL)
            except RuntimeError as error:
                raise DefinitionError(
                    f"its kernel calls something outside the C library: {error}"
                ) from error
        return _addresses[op, variant]


@functools.cache
def _environment() -> tuple[object, ...]:
    """What every kernel depends on: this package's ops, the toolchain and the machine."""
    sources = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        sources.update(path.read_bytes())
    return (
        sources.hexdigest(),
        [importlib.metadata.version(package) for package in ("llvmlite", "numba")],
        os.environ.get("NUMBA_BOUNDSCHECK"),
        machine_code.host(),
        machine_code.last_cache_bytes(),
    )


def _object_code(op: Op, variant: Variant) -> bytes:
    # A built-in kernel is known by its name, so a warm cache never has to import Numba.
    is_built_in = isinstance(op.cpu, str) and op.cpu.startswith("opwright.ops.")
    identity = op.cpu if is_built_in else fingerprint(op.cpu_kernel())
    key = hashlib.sha256(repr((identity, variant, _environment())).encode())
    path = folder() / f"{op.name}-{key.hexdigest()[:32]}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        code = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == _checksum(path, code):
            return code
    from opwright.ops.kernel import entry

    source, is_relocatable = entry.llvm_source(op.cpu_kernel(), variant)
    code = machine_code.assemble(source, SYMBOL)
    # A cache that cannot be written only costs the next process the same compilation.
    with contextlib.suppress(OSError):
        if is_relocatable:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.replacing(path) as scratch:
                scratch.write_bytes(_checksum(path, code) + code)
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()

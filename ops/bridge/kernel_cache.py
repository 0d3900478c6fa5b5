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
from typing import Any, NamedTuple

from opwright.models import files
from opwright.models.errors import DefinitionError
from opwright.ops.bridge.fingerprint import fingerprint
from opwright.ops.machine import machine_code
from opwright.ops.machine.machines import Machine, host, tuned_for
from opwright.ops.machine.variants import Variant
from opwright.ops.record import Binding, Op

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_addresses: dict[tuple[Op, Variant], int] = {}
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def folder() -> Path:
    if chosen := os.environ.get("OPWRIGHT_CACHE_DIR"):
        return Path(chosen)
    import platformdirs  # `make gpu-report` runs where it is not installed

    return Path(platformdirs.user_cache_dir("opwright"))


class Compiled(NamedTuple):
    symbol: str
    code: bytes
    """An object file that exports `symbol`."""
    is_relocatable: bool = True
    """False if it holds addresses of this process, and so is of no use to another."""


def address(
    op: Op,
    binding: Binding,
    present: tuple[bool, ...],
    keywords: Mapping[str, Any],
    cards: tuple[int, ...] = (),
) -> int:
    """The compute function for one node, compiled now if no cache has it."""
    variant = Variant.of(op, binding, present, keywords, cards)
    with _lock:
        if (op, variant) not in _addresses:
            symbol, code, _ = compiled(op, variant, host())
            try:
                _addresses[op, variant] = machine_code.load(code, symbol)
            except RuntimeError as error:
                raise DefinitionError(
                    f"its kernel calls something outside the C library: {error}"
                ) from error
        return _addresses[op, variant]


def is_built_in(op: Op, variant: Variant) -> bool:
    is_named = isinstance(op.cuda if variant.cards else op.cpu, str)
    return is_named and op.reference.__module__.startswith("opwright.ops.")


def _function(op: Op, variant: Variant) -> Any:
    return op.cuda_kernel() if variant.cards else op.cpu_kernel()


def stored(op: Op, variant: Variant, machine: Machine) -> Compiled | None:
    return _read(*_path_and_symbol(op, variant, machine))


def compiled(op: Op, variant: Variant, machine: Machine) -> Compiled:
    """From the disk, or else compiled now and stored there."""
    path, symbol = _path_and_symbol(op, variant, machine)
    if found := _read(path, symbol):
        return found
    from opwright.ops.kernel import entry

    assert machine == tuned_for() or variant.cards or not is_built_in(op, variant)
    source, is_relocatable = entry.llvm_source(_function(op, variant), variant)
    if variant.cards:
        from opwright.ops.cuda import cubins

        source = cubins.with_cubins(source, variant.cards)
    if machine != tuned_for() and "@llvm.x86." in source:  # LLVM would end the process
        raise DefinitionError("its kernel uses instructions that only some CPUs have")
    code = machine_code.assemble(source, machine, symbol)
    # A cache that cannot be written only costs the next process the same compilation.
    with contextlib.suppress(OSError):
        if is_relocatable:
            folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            with files.replacing(path) as scratch:
                scratch.write_bytes(_checksum(path, code) + code)
    return Compiled(symbol, code, is_relocatable)


@functools.cache
def _environment() -> tuple[object, ...]:
    """What every kernel depends on: this package's ops and the toolchain."""
    sources = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        sources.update(path.read_bytes())
    return (
        sources.hexdigest(),
        [importlib.metadata.version(package) for package in ("llvmlite", "numba")],
        os.environ.get("NUMBA_BOUNDSCHECK"),
    )


def _path_and_symbol(op: Op, variant: Variant, machine: Machine) -> tuple[Path, str]:
    # A built-in kernel is known by its name, so a warm cache never has to import Numba.
    is_named = is_built_in(op, variant)
    identity = op.name if is_named else (fingerprint(_function(op, variant)), tuned_for())
    triton = importlib.metadata.version("triton") if variant.cards else None
    key = hashlib.sha256(repr((identity, variant, machine, triton, _environment())).encode())
    digits = key.hexdigest()[:32]
    return folder() / f"{op.name}-{digits}.kernel", f"opwright_{digits}"


def _read(path: Path, symbol: str) -> Compiled | None:
    with contextlib.suppress(OSError):
        contents = path.read_bytes()
        code = contents[_CHECKSUM_BYTES:]
        if contents[:_CHECKSUM_BYTES] == _checksum(path, code):
            return Compiled(symbol, code)
    return None


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()

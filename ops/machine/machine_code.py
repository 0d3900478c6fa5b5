"""From LLVM's text to a self-contained object file, and from that to an address."""

import ctypes
import functools
import itertools
import os
from pathlib import Path
from typing import Any

from llvmlite import binding as llvm

_library_numbers = itertools.count()


@functools.cache
def host() -> tuple[str, str]:
    """The name and the features of the CPU that code is compiled for."""
    # Numba's own settings, so that a machine can stand in for a lesser one.
    if name := os.environ.get("NUMBA_CPU_NAME"):
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def last_cache_bytes() -> int:
    """The size of the largest cache, or a typical one where the system does not say."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip("K\n")) << 10 for size in sizes), default=32 << 20)


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = host()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=3, reloc="pic", codemodel="small")


def assemble(source: str, entry: str) -> bytes:
    """Optimise and compile `source`, keeping only `entry` and what it needs."""
    machine = _target_machine()
    module = llvm.parse_assembly(source)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != entry and not symbol.is_declaration and "llvm." not in symbol.name:
            symbol.linkage = "internal"
    module.data_layout = str(machine.target_data)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_target_machine(), use_jit_link=True)


def load(object_code: bytes, entry: str) -> int:
    """Link an object file against the C library, and return the address of `entry`."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    library = builder.export_symbol(entry).link(_linker(), f"library{next(_library_numbers)}")
    # Never collected, not even at exit, when another thread may still be inside a run.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, _linker())))
    return int(library[entry])

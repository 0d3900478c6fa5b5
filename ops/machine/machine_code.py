"""From LLVM's text to a self-contained object file, and from that to an address."""

import ctypes
import functools
import itertools
from typing import Any

from llvmlite import binding as llvm

from opwright.ops.machine.abi import FENCE, SYMBOL
from opwright.ops.machine.machines import Machine, host

_X86_FENCE = "call void @llvm.x86.sse.sfence()"
_PORTABLE_FENCE = "fence seq_cst"
_library_numbers = itertools.count()


def _target_machine(machine: Machine) -> Any:
    if machine.triple == llvm.get_process_triple():  # the others would take 9 MB of memory
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.cpu, machine.features, opt=3, reloc="pic", codemodel="small"
    )


def _fence(machine: Machine) -> Any:
    return llvm.parse_assembly(f"""
        declare void @llvm.x86.sse.sfence()
        define void @{FENCE}() {{
          {_X86_FENCE if machine.is_x86 else _PORTABLE_FENCE}
          ret void
        }}""")


def assemble(source: str, machine: Machine, name: str) -> bytes:
    """Optimise and compile a kernel. The object exports only its entry function, as `name`."""
    target = _target_machine(machine)
    module, fence = llvm.parse_assembly(source), _fence(machine)
    for each in (module, fence):
        each.triple, each.data_layout = machine.triple, str(target.target_data)
    module.link_in(fence)
    module.get_function(SYMBOL).name = name
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != name and not symbol.is_declaration and "llvm." not in symbol.name:
            symbol.linkage = "internal"
    passes = llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return bytes(target.emit_object(module))


@functools.cache
def _linker() -> Any:
    return llvm.create_lljit_compiler(_target_machine(host()), use_jit_link=True)


def load(object_code: bytes, entry: str) -> int:
    """Link an object file against the C library, and return the address of `entry`."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    library = builder.export_symbol(entry).link(_linker(), f"library{next(_library_numbers)}")
    # Never collected, not even at exit, when another thread may still be inside a run.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, _linker())))
    return int(library[entry])

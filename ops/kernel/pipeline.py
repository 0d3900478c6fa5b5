"""Numba's compiler, stopped once it has LLVM IR.

Numba links, optimises and assembles every function, and again inside each of its callers. A kernel
is only ever run whole, so `linked` and `machine_code.assemble` do each once.
"""

from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import register_pass
from numba.core.typed_passes import NopythonTypeInference


class _UnlinkedLibrary(JITCodeLibrary):  # type: ignore[misc]
    codegen = SimpleNamespace(set_env=lambda *_: None)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0


def linked(library: Any) -> str:
    """LLVM's text for a compiled function and all that it calls."""
    callees_first: dict[Any, None] = {}

    def visit(caller: Any) -> None:
        for callee in caller._linking_libraries if isinstance(caller, _UnlinkedLibrary) else ():
            if callee not in callees_first:
                visit(callee)
                callees_first[callee] = None

    visit(library)
    module = library._final_module.clone()
    for callee in reversed(callees_first):  # the linker drops what nothing has called yet
        module.link_in(callee._get_module_for_linking(), preserve=True)
    return str(module)


@register_pass(mutates_CFG=True, analysis_only=False)
class _TypeInference(NopythonTypeInference):  # type: ignore[misc]
    """Lets functions return arrays, which Numba forbids without its runtime: ours are all views."""

    _name = "opwright_type_inference"

    def run_pass(self, state: Any) -> Any:
        context = state.targetctx
        state.targetctx = context.subtarget(enable_nrt=True)
        try:
            return super().run_pass(state)
        finally:
            state.targetctx = context


class KernelCompiler(CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        self.state.library = _UnlinkedLibrary(self.state.targetctx.codegen(), "kernel")
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pipeline.passes = [
            (_TypeInference if step is NopythonTypeInference else step, description)
            for step, description in pipeline.passes
        ]
        pipeline.finalize()
        return [pipeline]

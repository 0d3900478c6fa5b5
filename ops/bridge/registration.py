"""Registering every op that this process knows, with kernels that are compiled on demand."""

import contextlib
import ctypes
import functools
import importlib.util
import sys
import threading
from typing import Any

from opwright.models.errors import InputError, RunError
from opwright.ops import catalog
from opwright.ops.body_names import kernel_names
from opwright.ops.bridge import nodes, shape_inference, table, words
from opwright.ops.bridge.c_api import api_at, callback
from opwright.ops.record import Binding, Op

_REGISTERED_MARK = "opwright.registered"
# Held from setting the shim's table until onnxruntime has read it.
_lock = threading.Lock()


@functools.cache
def _shim_path() -> str | None:
    spec = importlib.util.find_spec(f"{__package__}._shim")
    return spec.origin if spec else None


def why_no_kernels() -> str | None:
    """What this installation lacks, if it cannot run kernels."""
    if _shim_path():
        return None
    if sys.platform != "linux":
        return "opwright's kernels run only on Linux"
    return (
        "this installation has no kernels, because its C shim was not compiled; "
        "install a C compiler, such as gcc, and then install opwright again"
    )


def register(session_options: Any, *, cuda: bool = False) -> None:
    """Add the kernels of every op defined so far to `onnxruntime.SessionOptions`.

    With `cuda`, that includes those for CUDAExecutionProvider.
    """
    if not cuda:
        register_for(session_options, nodes.CPU)
        return
    from opwright.ops.machine.cuda_availability import require_cuda

    require_cuda()
    from opwright.ops.bridge.cuda_nodes import CPU_BESIDE_CUDA, CUDA  # imports Triton

    register_for(session_options, CPU_BESIDE_CUDA, CUDA)


def register_for(session_options: Any, *providers: nodes.Provider) -> None:
    if reason := why_no_kernels():
        raise RunError(reason)
    names, ops = [provider.name for provider in providers], tuple(catalog.all_ops())
    with _lock:
        try:
            registered = session_options.get_session_config_entry(_REGISTERED_MARK).split()
        except RuntimeError:
            registered = names
            _table_variable().value = _table(ops, providers)
            session_options.register_custom_ops_library(_shim_path())
            session_options.add_session_config_entry(_REGISTERED_MARK, " ".join(names))
    if missing := [name for name in names if name not in registered]:
        raise InputError(
            f"these SessionOptions were registered without {missing[0]}; open a new session with "
            "new options, and name that provider from the start"
        )


@functools.cache
def _table_variable() -> ctypes.c_void_p:
    return ctypes.c_void_p.in_dll(ctypes.CDLL(_shim_path()), table.VARIABLE)


@functools.cache
def _table(ops: tuple[Op, ...], providers: tuple[nodes.Provider, ...]) -> int:
    names = dict.fromkeys(op.domain for op in ops)
    return words.in_memory(
        [_domain(name, tuple(op for op in ops if op.domain == name), providers) for name in names]
    )


@functools.cache
def _domain(name: str, ops: tuple[Op, ...], providers: tuple[nodes.Provider, ...]) -> int:
    records = [_op(op, each) for each in providers for op in ops if each.has_kernel(op)]
    return words.in_memory(table.describe_domain(name, records))


@functools.cache
def _op(op: Op, provider: nodes.Provider) -> int:
    def signature(binding: Binding) -> table.SignatureRecord:
        provide = nodes.kernel_provider(provider, op, binding)
        return table.describe_signature(op, binding, (), provide, provider.host_inputs(op))

    def infer_shapes(api: int, context: int) -> None:
        # onnxruntime drops the status, and the kernel names the fault when it runs.
        with contextlib.suppress(Exception):
            shape_inference.infer(api_at(api), op, context)

    hook = callback(infer_shapes, 2) if shape_inference.is_possible(op) else None
    names, refusal = kernel_names(op), provider.if_on_cuda(op)
    return words.in_memory(table.describe_op(op, names, provider.name, signature, hook, refusal))

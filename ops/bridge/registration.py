"""Describing ops to onnxruntime: one OrtCustomOp for each name of an op and choice of dtypes."""

import contextlib
import ctypes
import functools
import importlib.util
import itertools
import threading
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import Any

from opwright.models.dtypes import ONNX_CODES
from opwright.models.errors import InputError
from opwright.ops import catalog
from opwright.ops.body_names import kernel_names
from opwright.ops.bridge import nodes, shape_inference
from opwright.ops.bridge.c_api import Api, address_of, callback, keep, libc
from opwright.ops.machine.abi import API_VERSION, Slot
from opwright.ops.record import DOMAIN_VERSION, Binding, Op

_REQUIRED, _OPTIONAL, _VARIADIC = range(3)
_REGISTERED_MARK = "opwright.registered"
_DEFAULT_MEMORY, _CPU_INPUT = 0, -2
_lock = threading.Lock()
# What the registration in progress is for: onnxruntime's call back to us has no room for it.
_providers: tuple[nodes.Provider, ...] = ()


def register(session_options: Any, *, cuda: bool = False) -> None:
    """Add the kernels of every op defined so far to `onnxruntime.SessionOptions`.

    With `cuda`, that includes those for CUDAExecutionProvider.
    """
    if not cuda:
        register_for(session_options, nodes.CPU)
        return
    from opwright.ops.cuda.availability import require_cuda

    require_cuda()
    from opwright.ops.bridge.cuda_nodes import CUDA  # imports Triton

    register_for(session_options, nodes.CPU, CUDA)


def register_for(session_options: Any, *providers: nodes.Provider) -> None:
    global _providers
    names = [provider.name for provider in providers]
    with _lock:
        try:
            registered = session_options.get_session_config_entry(_REGISTERED_MARK).split()
        except RuntimeError:
            _providers, registered = providers, names
            session_options.register_custom_ops_library(_entry_library())
            session_options.add_session_config_entry(_REGISTERED_MARK, " ".join(names))
    if missing := [name for name in names if name not in registered]:
        raise InputError(f"these SessionOptions were registered without {missing[0]}; use new ones")


@functools.cache
def _entry_library() -> str:
    spec = importlib.util.find_spec(f"{__package__}._entry")
    if spec is None or spec.origin is None:
        raise ImportError("opwright's entry library was not built; install the package with pip")
    hook = c_void_p.in_dll(ctypes.CDLL(spec.origin), "opwright_register_hook")
    hook.value = callback(_add_domains, 2)
    return spec.origin


def _add_domains(options: int, api_base: int) -> int:
    get_api = ctypes.CFUNCTYPE(c_void_p, ctypes.c_uint32)(
        c_void_p.from_address(api_base).value or 0
    )
    api = _api_at(get_api(API_VERSION))
    try:
        ops = catalog.all_ops()
        for name in dict.fromkeys(op.domain for op in ops):
            domain = _domain(api, name, tuple(op for op in ops if op.domain == name), _providers)
            api.call(Slot.AddCustomOpDomain, options, domain)
    except BaseException as error:  # ctypes would print it and report success
        return api.status(f"opwright could not register its ops: {error!r}")
    return 0


_api_at = functools.cache(Api)


@functools.cache
def _domain(api: Api, name: str, ops: tuple[Op, ...], providers: tuple[nodes.Provider, ...]) -> int:
    domain = api.fetch(Slot.CreateCustomOpDomain, name.encode())
    for provider, op in itertools.product(providers, ops):
        for binding in op.bindings():
            if provider.has_kernel(op) and op.runs_in_session(binding):
                for description in _describe(api, provider, op, binding):
                    api.call(Slot.CustomOpDomain_Add, domain, description)
    return domain


def _describe(api: Api, provider: nodes.Provider, op: Op, binding: Binding) -> list[int]:
    """Fill in an OrtCustomOp, field by field, for each of the op's names."""
    inputs = tuple(ONNX_CODES[operand.dtype(binding)] for operand in op.inputs)
    outputs = tuple(ONNX_CODES[operand.dtype(binding)] for operand in op.outputs)
    input_kinds = tuple(_OPTIONAL if operand.optional else _REQUIRED for operand in op.inputs)
    output_kinds = (_REQUIRED,) * (len(outputs) - 1) + (_VARIADIC if op.is_variadic else _REQUIRED,)
    on_host = provider.host_inputs(op)
    memories = tuple(_CPU_INPUT if each.name in on_host else _DEFAULT_MEMORY for each in op.inputs)

    def create_kernel(description: int, _api: int, info: int, result: int) -> None:
        c_void_p.from_address(result).value = nodes.create_state(api, provider, op, binding, info)
        # Read on each run, so sessions that use no kernel never load the compiler.
        words = (c_void_p * len(fields)).from_address(description)
        words[list(fields).index("KernelComputeV2")] = nodes.dispatcher()

    fields = {
        "version": API_VERSION,
        "CreateKernel": None,
        "GetName": None,
        "GetExecutionProviderType": _text(provider.name),
        "GetInputType": _lookup(inputs),
        "GetInputTypeCount": _constant(len(inputs)),
        "GetOutputType": _lookup(outputs),
        "GetOutputTypeCount": _constant(len(outputs)),
        "KernelCompute": None,
        # Native, because sessions are also destroyed while the interpreter shuts down.
        "KernelDestroy": address_of(libc.free),
        "GetInputCharacteristic": _lookup(input_kinds),
        "GetOutputCharacteristic": _lookup(output_kinds),
        "GetInputMemoryType": _lookup(memories),
        "GetVariadicInputMinArity": _constant(1),
        "GetVariadicInputHomogeneity": _constant(1),
        "GetVariadicOutputMinArity": _constant(1),
        "GetVariadicOutputHomogeneity": _constant(1),
        "CreateKernelV2": callback(_with_status(api, op, create_kernel), 4),
        "KernelComputeV2": None,
        "InferOutputShapeFn": _shape_function(api, op),
        "GetStartVersion": _constant(DOMAIN_VERSION),
        "GetEndVersion": _constant(2**31 - 1),
        "GetMayInplace": _first_pair() if op.in_place else None,
        "ReleaseMayInplace": _constant(0),
        "GetAliasMap": None,
        "ReleaseAliasMap": None,
    }
    named = (fields | {"GetName": _text(name)} for name in kernel_names(op))
    return [keep((c_void_p * len(fields))(*each.values())) for each in named]


def _with_status(api: Api, op: Op, function: Callable[..., None]) -> Callable[..., int]:
    def guarded(*words: int) -> int:
        try:
            function(*words)
        except BaseException as error:  # ctypes would print it and report success
            return api.status(f"{op.name}: {str(error) or repr(error)}")
        return 0

    return guarded


@functools.cache
def _shape_function(api: Api, op: Op) -> int | None:
    if not shape_inference.is_possible(op):
        return None

    def infer(_op: int, context: int) -> None:
        # onnxruntime drops the status, and the kernel names the fault when it runs.
        with contextlib.suppress(Exception):
            shape_inference.infer(api, op, context)

    return callback(infer, 2)


@functools.cache
def _constant(word: int) -> int:
    return callback(lambda: word, 0)


@functools.cache
def _text(text: str) -> int:
    return _constant(keep(ctypes.create_string_buffer(text.encode())))


@functools.cache
def _lookup(words: tuple[int, ...]) -> int:
    return callback(lambda _op, index: words[index], 2)


@functools.cache
def _first_pair() -> int:
    """Tells onnxruntime that output 0 may take over the buffer of input 0."""
    zero = keep(c_int(0))

    def pairs(input_indices: int, output_indices: int) -> int:
        c_void_p.from_address(input_indices).value = zero
        c_void_p.from_address(output_indices).value = zero
        return 1

    return callback(pairs, 2)

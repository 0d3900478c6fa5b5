"""Describing ops to onnxruntime: one OrtCustomOp for each op and choice of dtypes."""

import contextlib
import ctypes
import functools
import importlib.util
import threading
from collections.abc import Callable
from ctypes import c_int, c_void_p
from typing import Any

from opwright.models.dtypes import ONNX_CODES
from opwright.ops import catalog
from opwright.ops.record import DOMAIN_VERSION, Binding, Op
from opwright.ops.runtime import nodes, shape_inference
from opwright.ops.runtime.abi import API_VERSION, Slot
from opwright.ops.runtime.c_api import Api, address_of, callback, keep, libc

_REQUIRED, _OPTIONAL, _VARIADIC = range(3)
_REGISTERED_MARK = "opwright.registered"
_lock = threading.Lock()


def register(session_options: Any) -> None:
    """Add the kernels of every op defined so far to `onnxruntime.SessionOptions`."""
    with _lock:
        try:
            session_options.get_session_config_entry(_REGISTERED_MARK)
        except RuntimeError:
            session_options.register_custom_ops_library(_entry_library())
            session_options.add_session_config_entry(_REGISTERED_MARK, "1")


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
            domain = _domain(api, name, tuple(op for op in ops if op.domain == name))
            api.call(Slot.AddCustomOpDomain, options, domain)
    except BaseException as error:  # ctypes would print it and report success
        return api.status(f"opwright could not register its ops: {error!r}")
    return 0


_api_at = functools.cache(Api)


@functools.cache
def _domain(api: Api, name: str, ops: tuple[Op, ...]) -> int:
    domain = api.fetch(Slot.CreateCustomOpDomain, name.encode())
    for op in ops:
        for binding in op.bindings():
            if op.runs_in_session(binding):
                api.call(Slot.CustomOpDomain_Add, domain, _describe(api, op, binding))
    return domain


def _describe(api: Api, op: Op, binding: Binding) -> int:
    """Fill in an OrtCustomOp, field by field."""
    inputs = tuple(ONNX_CODES[operand.dtype(binding)] for operand in op.inputs)
    outputs = tuple(ONNX_CODES[operand.dtype(binding)] for operand in op.outputs)
    input_kinds = tuple(_OPTIONAL if operand.optional else _REQUIRED for operand in op.inputs)
    output_kinds = (_REQUIRED,) * (len(outputs) - 1) + (_VARIADIC if op.is_variadic else _REQUIRED,)

    def create_kernel(_op: int, _api: int, info: int, result: int) -> None:
        c_void_p.from_address(result).value = nodes.create_state(api, op, binding, info)
        # Read on each run, so sessions that use no kernel never load the compiler.
        description[list(fields).index("KernelComputeV2")] = nodes.dispatcher()

    fields = {
        "version": API_VERSION,
        "CreateKernel": None,
        "GetName": _constant(keep(ctypes.create_string_buffer(op.name.encode()))),
        "GetExecutionProviderType": _constant(0),
        "GetInputType": _lookup(inputs),
        "GetInputTypeCount": _constant(len(inputs)),
        "GetOutputType": _lookup(outputs),
        "GetOutputTypeCount": _constant(len(outputs)),
        "KernelCompute": None,
        # Native, because sessions are also destroyed while the interpreter shuts down.
        "KernelDestroy": address_of(libc.free),
        "GetInputCharacteristic": _lookup(input_kinds),
        "GetOutputCharacteristic": _lookup(output_kinds),
        "GetInputMemoryType": _constant(0),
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
    description = (c_void_p * len(fields))(*fields.values())
    return keep(description)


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

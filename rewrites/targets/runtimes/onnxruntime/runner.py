"""Any release of onnxruntime from 1.17 on. The runners of its other providers build on this."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime

from opwright.rewrites.targets.running.messages import DTYPES, Model, Packed, Run

_FATAL_ONLY = 4
_CPU = "CPUExecutionProvider"
# By ONNX's codes, for the types that NumPy lacks and that are not of 8 bits.
_BITS = {16: 16, 21: 4, 22: 4, 23: 4, 25: 2, 26: 2}


def version() -> str:
    return f"onnxruntime {onnxruntime.__version__}"


def registry() -> list[Any]:
    """Its records of CPU kernels, and each op's attributes and counts of inputs and outputs."""
    state = onnxruntime.capi._pybind_state
    records = [
        [each.domain, each.op_name, each.version_range, each.type_constraints]
        for each in state.get_all_opkernel_def()
        if each.provider == _CPU
    ]
    schemas = {
        f"{each.domain}::{each.name}".removeprefix("::"): [
            list(each.attributes),
            [each.min_input, each.max_input],
            [each.min_output, each.max_output],
        ]
        for each in state.get_all_operator_schema()
    }
    return [records, schemas]


def quiet_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    return options


def load(model: Model) -> Run:
    return open_session(model, quiet_options(), [_CPU])


def open_session(model: Model, options: Any, providers: Any = None) -> Run:
    session = onnxruntime.InferenceSession(model.path, options, providers, enable_fallback=False)
    session.disable_fallback()
    quiet = onnxruntime.RunOptions()
    quiet.log_severity_level = _FATAL_ONLY
    if all(port.code in (0, *DTYPES) for port in (*model.inputs, *model.outputs)):
        return lambda feeds: session.run(None, feeds, quiet)

    def run(feeds: Mapping[str, Any]) -> list[Any]:
        values = {name: _to_value(data) for name, data in feeds.items()}
        results = session.run_with_ort_values(None, values, quiet)
        return [_from_value(results[at], port.code) for at, port in enumerate(model.outputs)]

    return run


def _to_value(data: Any) -> Any:
    if not isinstance(data, Packed):
        return onnxruntime.OrtValue.ortvalue_from_numpy(data)
    value = _allocated(data.shape, data.code)
    if data.data:
        ctypes.memmove(value.data_ptr(), data.data, len(data.data))
    return value


def _allocated(shape: list[int], code: int) -> Any:
    if tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 20):
        return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, code)
    # Before that, Python could get a tensor of such a type only as a model's output.
    caster = onnxruntime.InferenceSession(_cast_model(code), quiet_options(), [_CPU])
    zeros = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, np.float32))
    return caster.run_with_ort_values(None, {"x": zeros})[0]


def _cast_model(code: int) -> bytes:
    """`y = Cast<to=code>(x)` as a ModelProto, by the numbers of the fields in onnx.proto."""

    def field(number: int, content: Any) -> bytes:
        if isinstance(content, int):
            return bytes([number << 3, *[1] * (number >= 16), content])
        return bytes([number << 3 | 2, len(content)]) + bytes(content)

    def value(name: bytes, kind: int) -> bytes:
        return field(1, name) + field(2, field(1, field(1, kind)))

    to = field(1, b"to") + field(3, code) + field(20, 2)
    node = field(1, b"x") + field(2, b"y") + field(4, b"Cast") + field(5, to)
    graph = field(1, node) + field(11, value(b"x", 1)) + field(12, value(b"y", code))
    return field(1, 9) + field(7, graph) + field(8, field(2, 19))


def _from_value(value: Any, code: int) -> Any:
    if code in DTYPES:
        return value.numpy().copy()
    size = (math.prod(value.shape()) * _BITS.get(code, 8) + 7) // 8
    return Packed(code, value.shape(), ctypes.string_at(value.data_ptr(), size) if size else b"")

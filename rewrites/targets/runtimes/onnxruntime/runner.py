"""Any release of onnxruntime from 1.17 on. The runners of its other providers build on this."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import onnxruntime

from opwright.rewrites.targets.running.messages import DTYPES, Model, Packed, Run

_FATAL_ONLY = 4
# By ONNX's codes, for the types that NumPy lacks and that are not of 8 bits.
_BITS = {16: 16, 21: 4, 22: 4, 23: 4, 25: 2, 26: 2}


def version() -> str:
    return f"onnxruntime {onnxruntime.__version__}"


def quiet_options() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    return options


def load(model: Model) -> Run:
    return open_session(model, quiet_options(), ["CPUExecutionProvider"])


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
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(data.shape, data.code)
    if data.data:
        ctypes.memmove(value.data_ptr(), data.data, len(data.data))
    return value


def _from_value(value: Any, code: int) -> Any:
    if code in DTYPES:
        return value.numpy().copy()
    size = (math.prod(value.shape()) * _BITS.get(code, 8) + 7) // 8
    return Packed(code, value.shape(), ctypes.string_at(value.data_ptr(), size) if size else b"")

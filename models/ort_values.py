"""Running a session on types that onnxruntime does not convert from or to NumPy."""

import ctypes
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import numpy_helper

from opwright.models.dtypes import Array, Data

_EXOTIC_TYPE = re.compile(r"tensor\((bfloat16|float[48]e\w+|u?int[24])\)")


def bind(session: Any, feeds: Mapping[str, Data]) -> Callable[..., Any]:
    """A call that runs the session on these inputs, and that may be given RunOptions."""
    edges = (*session.get_inputs(), *session.get_outputs())
    if not any(_EXOTIC_TYPE.fullmatch(edge.type) for edge in edges):
        return functools.partial(session.run, None, dict(feeds))
    values = {name: _to_ort_value(np.asarray(data)) for name, data in feeds.items()}
    return functools.partial(session.run_with_ort_values, None, values)


def run(session: Any, feeds: Mapping[str, Data], options: Any) -> list[Data]:
    return [
        _from_ort_value(result) if isinstance(result, onnxruntime.OrtValue) else result
        for result in bind(session, feeds)(options)
    ]


def packed(array: Array) -> bytes:
    """As runtimes hold it, with several elements in a byte where they fit."""
    return bytes(numpy_helper.from_array(array).raw_data)


def unpacked(data: bytes, code: int, shape: Sequence[int]) -> Array:
    return numpy_helper.to_array(onnx.TensorProto(data_type=code, dims=shape, raw_data=data))


def on_device(array: Array, device: str) -> Any:
    if not _EXOTIC_TYPE.fullmatch(f"tensor({array.dtype.name.replace('_', '')})"):
        return onnxruntime.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"), device)
    return _to_ort_value(array)  # a binding copies it to the device once


def _to_ort_value(array: Array) -> Any:
    if array.dtype.hasobject:
        raise TypeError("onnxruntime cannot take strings beside a type that NumPy lacks")
    code, data = onnx.helper.np_dtype_to_tensor_dtype(array.dtype), packed(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, code)
    if data:
        ctypes.memmove(value.data_ptr(), data, len(data))
    return value


def _from_ort_value(value: Any) -> Array:
    if value.element_type() == onnx.TensorProto.STRING:
        return np.asarray(value.numpy())
    # onnxruntime 1.20 cannot give the size in bytes.
    size = (math.prod(value.shape()) * ir.DataType(value.element_type()).bitwidth + 7) // 8
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return unpacked(data, value.element_type(), value.shape())

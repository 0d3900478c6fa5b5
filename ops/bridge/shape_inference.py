"""Answering onnxruntime's shape inference from an op's shape rule."""

import ctypes
import itertools
from ctypes import c_char_p, c_int64
from typing import Any

import numpy as np

from opwright.models.dtypes import ONNX_CODES
from opwright.ops.bridge.c_api import Api, OrtError
from opwright.ops.machine.abi import Slot
from opwright.ops.record import Attribute, Op
from opwright.ops.shapes import Dims, Spec

_DTYPES = {code: dtype for dtype, code in ONNX_CODES.items()}
# OrtOpAttrType and the element type, for each kind of attribute.
_ATTRIBUTE_TYPES = {
    "int": (1, "int64"),
    "ints": (2, "int64"),
    "float": (3, "float32"),
    "floats": (4, "float32"),
    "str": (5, "uint8"),
}
_unknown_axes = itertools.count()


def is_possible(op: Op) -> bool:
    """onnxruntime's hook cannot count outputs, and before 1.32 it crashes on an absent input.

    Such ops still get their output types, and `rewrite` stores their shapes in the file.
    """
    return bool(op.shapes) and not op.is_variadic and not any(each.optional for each in op.inputs)


def infer(api: Api, op: Op, context: int) -> None:
    infos = [
        api.fetch(Slot.ShapeInferContext_GetInputTypeShape, context, index)
        for index in range(len(op.inputs))
    ]
    shapes = [_read_shape(api, info) for info in infos]
    # The hook shows an unknown rank as rank 0, so trust that only where nothing else is allowed.
    if not all(shape or each.is_scalar for shape, each in zip(shapes, op.inputs, strict=True)):
        return
    given = {
        attribute.name: _read_attribute(api, context, attribute) for attribute in op.attributes
    }
    binding = op.bind([_DTYPES[api.fetch(Slot.GetTensorElementType, info)] for info in infos])
    results = op.output_shapes(list(map(Spec, shapes)), op.keywords(given, len(op.outputs)))
    for index, (operand, shape) in enumerate(zip(op.outputs, results, strict=True)):
        if shape is not None:
            _write_shape(api, context, index, ONNX_CODES[operand.dtype(binding)], shape)


def _read_shape(api: Api, info: int) -> Dims:
    sizes = api.dimensions(info)
    names = (c_char_p * len(sizes))()
    api.call(Slot.GetSymbolicDimensions, info, names, len(sizes))
    return tuple(
        size if size >= 0 else (name or b"").decode() or None
        for size, name in zip(sizes, names, strict=True)
    )


def _write_shape(api: Api, context: int, index: int, type_code: int, shape: Dims) -> None:
    # An unknown size needs some name, and it must be one that no other axis has.
    names = [
        b"" if isinstance(dim, int) else (dim or f"opwright_{next(_unknown_axes)}").encode()
        for dim in shape
    ]
    sizes = [dim if isinstance(dim, int) else -1 for dim in shape]
    info = api.fetch(Slot.CreateTensorTypeAndShapeInfo)
    try:
        api.call(Slot.SetTensorElementType, info, type_code)
        api.call(Slot.SetDimensions, info, (c_int64 * len(shape))(*sizes), len(shape))
        api.call(Slot.SetSymbolicDimensions, info, (c_char_p * len(shape))(*names), len(shape))
        api.call(Slot.ShapeInferContext_SetOutputTypeShape, context, index, info)
    finally:
        api.raw(Slot.ReleaseTensorTypeAndShapeInfo, info)


def _read_attribute(api: Api, context: int, attribute: Attribute) -> Any:
    try:
        handle = api.fetch(Slot.ShapeInferContext_GetAttribute, context, attribute.name.encode())
    except OrtError:
        return attribute.default
    type_code, dtype = _ATTRIBUTE_TYPES[attribute.kind]
    buffer = ctypes.create_string_buffer(4096)
    length = api.fetch(Slot.ReadOpAttr, handle, type_code, buffer, len(buffer))
    if attribute.kind == "str":
        return buffer.value.decode()
    values = np.frombuffer(buffer.raw[:length], dtype).tolist()
    return values if attribute.kind in ("ints", "floats") else values[0]

"""Element types, as NumPy dtypes. Opening a session needs these, so onnx is not imported here."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
# What flows along an edge of a graph: a tensor, or a sequence of tensors.
Data: TypeAlias = Array | list[Array]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)

INTEGERS = (INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64)
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
NUMBERS_AND_BOOL = (BOOL, *INTEGERS, *FLOATS)

# TensorProto.DataType, which onnxruntime's C API shares.
ONNX_CODES: dict[DType, int] = {
    FLOAT32: 1,
    UINT8: 2,
    INT8: 3,
    UINT16: 4,
    INT16: 5,
    INT32: 6,
    INT64: 7,
    STRING: 8,
    BOOL: 9,
    FLOAT16: 10,
    FLOAT64: 11,
    UINT32: 12,
    UINT64: 13,
    BFLOAT16: 16,
}


def name_of(dtype: DType) -> str:
    return "string" if dtype.kind in "OUS" else dtype.name


def is_float(dtype: DType) -> bool:
    # The kind of ml_dtypes' floats is "V".
    return "float" in dtype.name


def has_negative_zero(array: Array) -> bool:
    return is_float(array.dtype) and bool(np.any((array == 0) & np.signbit(array)))

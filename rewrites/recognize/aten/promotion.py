"""PyTorch's dtypes, and the one in which it computes with operands of several."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from opwright.graph.builder import Builder, Decline, Value
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.rewrites.recognize.aten.table import Number, RunTimeNumber, Term

# What a reference gets for a `Term`.
Given: TypeAlias = Array | Number

_SCALAR_TYPES = {
    0: dtypes.UINT8,
    1: dtypes.INT8,
    2: dtypes.INT16,
    3: dtypes.INT32,
    4: dtypes.INT64,
    5: dtypes.FLOAT16,
    6: dtypes.FLOAT32,
    7: dtypes.FLOAT64,
    11: dtypes.BOOL,
    15: dtypes.BFLOAT16,
}
_NUMBER_TYPES = {bool: dtypes.BOOL, int: dtypes.INT64, float: dtypes.FLOAT32}


def scalar_type(code: int | None, default: DType) -> DType:
    """The dtype that a `ScalarType` argument names."""
    if code is not None and code not in _SCALAR_TYPES:
        raise Decline(f"PyTorch's dtype number {code} is not a real number type that ONNX has")
    return default if code is None else _SCALAR_TYPES[code]


def as_float(dtype: DType) -> DType:
    """The dtype that a function such as `exp` returns: integers become float32."""
    return dtype if dtypes.is_float(dtype) else dtypes.FLOAT32


def working_type(dtype: DType) -> DType:
    """PyTorch computes with 16-bit floats in float32, and rounds once."""
    return dtypes.FLOAT32 if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else dtype


def _kind(dtype: DType) -> int:
    return 2 if dtypes.is_float(dtype) else int(dtype != dtypes.BOOL)


def _promote(first: DType, second: DType) -> DType:
    if _kind(first) != _kind(second) or first == second:
        return max(first, second, key=_kind)
    return np.promote_types(working_type(first), working_type(second))


def common_type(given: Sequence[DType]) -> DType:
    return functools.reduce(_promote, given)


def result_type(*terms: Term | Array) -> DType:
    """PyTorch's promotion: tensors with axes outrank those without, which outrank numbers.

    A lower rank decides only if it is of a higher kind (bool, then integer, then float).
    """
    known = [_dtype_of(term) for term in terms]
    if len(set(known)) == 1:
        return known[0]
    groups: list[list[DType]] = [[], [], []]
    for term, dtype in zip(terms, known, strict=True):
        if isinstance(term, Value | np.ndarray):
            if term.shape is None and sum(isinstance(each, Value) for each in terms) > 1:
                raise Decline("its dtype depends on the rank of an operand, which is unknown")
            groups[term.shape is not None and not len(term.shape)].append(dtype)
        else:
            groups[2].append(dtype)
    return max((common_type(group) for group in groups if group), key=_kind)


def _dtype_of(term: Term | Array) -> DType:
    if isinstance(term, RunTimeNumber):
        return (dtypes.BOOL, dtypes.INT64, dtypes.FLOAT32)[_kind(_dtype_of(term.value))]
    if not isinstance(term, Value):
        return term.dtype if isinstance(term, np.ndarray) else _NUMBER_TYPES[type(term)]
    if not term.dtype:
        raise Decline(f"the dtype of {term.name!r} is unknown")
    return term.dtype.numpy()


def to_array(term: Given, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(term).astype(dtype)


def to_value(g: Builder, term: Term, dtype: DType) -> Value:
    term = term.value if isinstance(term, RunTimeNumber) else term
    return g.cast(term, dtype) if isinstance(term, Value) else g.const(to_array(term, dtype))


def evaluate(function: Callable[..., Any], dtype: DType, *terms: Given) -> Array:
    """`function(*terms)` in the working type of `dtype`, as `dtype`."""
    return to_array(function(*(to_array(term, working_type(dtype)) for term in terms)), dtype)


def write(g: Builder, make: Callable[..., Value], dtype: DType, *terms: Term) -> Value:
    """`make(*terms)` as ONNX nodes in the working type of `dtype`, cast to `dtype`."""
    return g.cast(make(*(to_value(g, term, working_type(dtype)) for term in terms)), dtype)

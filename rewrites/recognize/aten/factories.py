"""Operators that make a tensor."""

import math
from typing import Any

import numpy as np

from opwright.graph.builder import Decline, Value
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.rewrites.engine.rule import Replacement, Rule, Site
from opwright.rewrites.recognize.aten.promotion import (
    Given,
    result_type,
    scalar_type,
    to_array,
    to_value,
)
from opwright.rewrites.recognize.aten.table import Number, Term, aten


def _fill(g: Site, shape: Value, value: Term, dtype: DType) -> Value:
    return g.Expand(to_value(g, value, dtype), g.vector(shape))


def _filled(shape: Any, value: Given, dtype: DType) -> Array:
    return np.full(shape, to_array(value, dtype))


def _of_one_number(name: str, number: int) -> list[Rule]:
    @aten(name, lambda shape, code: _filled(shape, number, scalar_type(code, dtypes.FLOAT32)))
    def plain(g: Site, shape: Value, dtype: int | None) -> Replacement:
        return _fill(g, shape, number, scalar_type(dtype, dtypes.FLOAT32))

    @aten(f"{name}_like", lambda x, code: _filled(x.shape, number, scalar_type(code, x.dtype)))
    def like(g: Site, x: Value, dtype: int | None) -> Replacement:
        return _fill(g, g.Shape(x), number, scalar_type(dtype, g.dtype(x)))

    @aten(f"new_{name}", lambda x, shape, code: _filled(shape, number, scalar_type(code, x.dtype)))
    def new(g: Site, x: Value, shape: Value, dtype: int | None) -> Replacement:
        return _fill(g, shape, number, scalar_type(dtype, g.dtype(x)))

    return [plain, like, new]


RULES = [*_of_one_number("zeros", 0), *_of_one_number("ones", 1)]


@aten(
    "full",
    lambda shape, value, code: _filled(shape, value, scalar_type(code, result_type(value))),
)
def full(g: Site, shape: Value, value: Term, dtype: int | None) -> Replacement:
    return _fill(g, shape, value, scalar_type(dtype, result_type(value)))


@aten(
    "full_like",
    lambda x, value, code: _filled(x.shape, value, scalar_type(code, x.dtype)),
    "fill",
)
def full_like(g: Site, x: Value, value: Term, dtype: int | None) -> Replacement:
    return _fill(g, g.Shape(x), value, scalar_type(dtype, g.dtype(x)))


@aten("new_full", lambda x, shape, value, code: _filled(shape, value, scalar_type(code, x.dtype)))
def new_full(g: Site, x: Value, shape: Value, value: Term, dtype: int | None) -> Replacement:
    return _fill(g, shape, value, scalar_type(dtype, g.dtype(x)))


def _arange(end: Number, code: int | None, start: Number, step: Number) -> Array:
    steps = np.arange(math.ceil((end - start) / step))
    return to_array(start + steps * step, scalar_type(code, result_type(start, end, step)))


@aten("arange", _arange)
def arange(g: Site, end: Term, dtype: int | None, start: Term = 0, step: Term = 1) -> Replacement:
    bounds = start, end, step
    natural = result_type(*bounds)
    result, is_float = scalar_type(dtype, natural), dtypes.is_float(natural)
    if is_float and not dtypes.is_float(result):
        raise Decline("it makes integers from bounds that are floats")
    wide = dtypes.FLOAT64 if is_float else dtypes.INT64
    start, end, step = (g.scalar(to_value(g, each, wide)) for each in bounds)
    if not is_float:
        return g.cast(g.Range(start, end, step), result)
    # Range would add the step again and again, and accumulate rounding errors.
    count = g.cast(g.Ceil(g.Div(g.Sub(end, start), step)), dtypes.INT64)
    return g.cast(g.Add(start, g.Mul(g.cast(g.Range(0, count, 1), wide), step)), result)

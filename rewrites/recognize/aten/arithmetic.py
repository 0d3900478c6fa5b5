"""Operators on two or three broadcast operands."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.graph.builder import Decline, Value
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.builtin.masked_fill.definition import may_hold_negative_zero, select_exactly
from opwright.ops.shapes import require
from opwright.rewrites.engine.rule import Replacement, Rule, Site
from opwright.rewrites.recognize.aten.promotion import (
    Given,
    as_float,
    evaluate,
    result_type,
    to_array,
    to_value,
    write,
)
from opwright.rewrites.recognize.aten.table import Term, aten


def _summing(name: str, subtracts: bool, is_reversed: bool = False) -> Rule:
    def check(dtype: DType, alpha: Any) -> DType:
        require(not subtracts or dtype != dtypes.BOOL, "bool tensors cannot be subtracted")
        require(dtypes.is_float(dtype) or type(alpha) is not float, "alpha must be an integer here")
        return dtype

    def reference(a: Given, b: Given, alpha: Given) -> Array:
        dtype = check(result_type(a, b), alpha)
        terms = [
            to_array(each, dtype) for each in ((b, a, alpha) if is_reversed else (a, b, alpha))
        ]
        return evaluate(lambda x, y, k: x - y * k if subtracts else x + y * k, dtype, *terms)

    def convert(g: Site, a: Term, b: Term, alpha: Term) -> Replacement:
        dtype = check(result_type(a, b), alpha)
        x, y = (to_value(g, each, dtype) for each in ((b, a) if is_reversed else (a, b)))
        is_bool = dtype == dtypes.BOOL
        join, scale = (g.Or, g.And) if is_bool else (g.Sub if subtracts else g.Add, g.Mul)
        if alpha == 1:
            return join(x, y)
        return write(
            g, lambda p, q, k: join(p, scale(q, k)), dtype, x, y, to_value(g, alpha, dtype)
        )

    return aten(name, reference)(convert)


@aten("mul", lambda a, b: evaluate(np.multiply, result_type(a, b), a, b), "multiply")
def mul(g: Site, a: Term, b: Term) -> Replacement:
    dtype = result_type(a, b)
    return write(g, g.And if dtype == dtypes.BOOL else g.Mul, dtype, a, b)


@aten("outer", lambda a, b: evaluate(np.outer, result_type(a, b), a, b))
def outer(g: Site, a: Value, b: Value) -> Replacement:
    dtype = result_type(a, b)
    return write(g, g.And if dtype == dtypes.BOOL else g.Mul, dtype, g.Unsqueeze(a, [1]), b)


def _divide(a: Given, b: Given, rounding_mode: str | None) -> Array:
    dtype = result_type(a, b)
    if rounding_mode is None:
        return evaluate(np.divide, as_float(dtype), a, b)
    require(dtypes.is_float(dtype) or np.all(b), "division by zero")
    if rounding_mode == "floor":
        return evaluate(np.floor_divide, dtype, a, b)
    if dtypes.is_float(dtype):
        return np.trunc(evaluate(np.divide, dtype, a, b))
    return evaluate(lambda x, y: (x - np.fmod(x, y)) // y, dtype, a, b)


def _needs_wrapping(g: Site, rest: Value, divisor: Value) -> Value:
    """Whether a remainder of truncating division has another sign than the divisor."""
    return g.And(g.Not(g.Equal(rest, 0)), g.Xor(g.Less(rest, 0), g.Less(divisor, 0)))


def _floor_divide(g: Site, x: Value, y: Value) -> Value:
    g.require_opset(11)
    dtype = g.dtype(x)
    if not dtypes.is_float(dtype):
        quotient = g.Div(x, y)
        return g.Sub(quotient, g.cast(_needs_wrapping(g, g.Sub(x, g.Mul(quotient, y)), y), dtype))
    # As Python does: 1 // 0.1 is 9, though 1 / 0.1 rounds to 10.
    rest = g.Mod(x, y, fmod=1)
    quotient = g.Sub(g.Div(g.Sub(x, rest), y), g.cast(_needs_wrapping(g, rest, y), dtype))
    floor = g.Floor(quotient)
    nearest = g.Add(floor, g.cast(g.Greater(g.Sub(quotient, floor), 0.5), dtype))
    return g.Where(g.Equal(y, 0), g.Div(x, y), nearest)


@aten("div", _divide, "divide", "true_divide")
def div(g: Site, a: Term, b: Term, rounding_mode: str | None) -> Replacement:
    dtype = result_type(a, b)
    require(rounding_mode in (None, "floor", "trunc"), "the rounding mode is unknown")
    if rounding_mode == "floor":
        return write(g, lambda x, y: _floor_divide(g, x, y), dtype, a, b)
    quotient = write(g, g.Div, dtype if rounding_mode else as_float(dtype), a, b)
    if rounding_mode and dtypes.is_float(dtype):
        return g.Mul(g.Sign(quotient), g.Floor(g.Abs(quotient)))
    return quotient


@aten("floor_divide", lambda a, b: _divide(a, b, "floor"), "floordiv")
def floor_divide(g: Site, a: Term, b: Term) -> Replacement:
    return write(g, lambda x, y: _floor_divide(g, x, y), result_type(a, b), a, b)


def _remainder(a: Given, b: Given) -> Array:
    dtype = result_type(a, b)
    require(dtypes.is_float(dtype) or np.all(b), "division by zero")
    return evaluate(np.remainder, dtype, to_array(a, dtype), to_array(b, dtype))


@aten("remainder", _remainder)
def remainder(g: Site, a: Term, b: Term) -> Replacement:
    def of_floats(x: Value, y: Value) -> Value:
        g.require_opset(11)
        rest = g.Mod(x, y, fmod=1)
        return g.Where(_needs_wrapping(g, rest, y), g.Add(rest, y), rest)

    dtype = result_type(a, b)
    make = of_floats if dtypes.is_float(dtype) else g.Mod
    return write(g, make, dtype, to_value(g, a, dtype), to_value(g, b, dtype))


def _takes_root(dtype: DType, exponent: Term | Array) -> bool:
    """Whether PyTorch takes a square root, which differs from a power at -inf."""
    return isinstance(exponent, float) and abs(exponent) == 0.5 and dtype != dtypes.FLOAT16


def _power(a: Given, b: Given) -> Array:
    if _takes_root(dtype := result_type(a, b), b):
        return evaluate(lambda x: np.sqrt(x) if b > 0 else 1 / np.sqrt(x), dtype, a)
    # NumPy would take a root too if it saw a single exponent of 0.5.
    return evaluate(lambda x, y: np.power(x, np.ones_like(x) * y), dtype, a, b)


@aten("pow", _power)
def power(g: Site, a: Term, b: Term) -> Replacement:
    if _takes_root(dtype := result_type(a, b), b):
        return write(g, lambda x: g.Sqrt(x) if b == 0.5 else g.Reciprocal(g.Sqrt(x)), dtype, a)
    if dtypes.is_float(dtype):
        return write(g, g.Pow, dtype, a, b)
    # onnxruntime's Pow takes integers through float64, which loses their low digits.
    if not isinstance(b, int) or dtype == dtypes.BOOL:
        raise Decline("a power of integers needs an exponent that is a number")
    require(b >= 0, "integers cannot be raised to a negative power")
    base = to_value(g, a, dtype)
    result = base if b else g.Add(g.Mul(base, 0), 1)
    for digit in bin(b)[3:]:
        result = g.Mul(result, result)
        result = g.Mul(result, base) if digit == "1" else result
    return result


def _comparison(name: str, function: np.ufunc, make: Callable[[Site, Value, Value], Value]) -> Rule:
    def reference(a: Given, b: Given) -> Array:
        dtype = result_type(a, b)
        return np.asarray(function(to_array(a, dtype), to_array(b, dtype)))

    def convert(g: Site, a: Term, b: Term) -> Replacement:
        dtype = result_type(a, b)
        if dtype not in (dtypes.INT32, dtypes.INT64):
            g.require_opset(11)
        x, y = (to_value(g, each, dtype) for each in (a, b))
        if dtype == dtypes.BOOL:
            x, y = g.cast(x, dtypes.INT32), g.cast(y, dtypes.INT32)
        return make(g, x, y)

    return aten(name, reference)(convert)


def _at_most(g: Site, x: Value, y: Value) -> Value:
    return g.LessOrEqual(x, y) if g.opset >= 12 else g.Or(g.Less(x, y), g.Equal(x, y))


def _logical(name: str, function: np.ufunc, op_type: str) -> Rule:
    def convert(g: Site, a: Value, b: Value) -> Replacement:
        return g.multi(op_type, 1, g.cast(a, dtypes.BOOL), g.cast(b, dtypes.BOOL))[0]

    return aten(name, function)(convert)


def _bitwise(word: str, function: np.ufunc) -> Rule:
    def convert(g: Site, a: Term, b: Term) -> Replacement:
        dtype = result_type(a, b)
        require(not dtypes.is_float(dtype), "bitwise operators do not take floats")
        op_type = "Bitwise" * (dtype != dtypes.BOOL) + word.title()
        return write(g, getattr(g, op_type), dtype, a, b)

    def reference(a: Given, b: Given) -> Array:
        return evaluate(function, result_type(a, b), a, b)

    return aten(f"bitwise_{word}", reference, f"__{word}__", f"__i{word}__")(convert)


def extreme(g: Site, op_type: str, dtype: DType, a: Term, b: Term) -> Value:
    """Max or Min."""
    if not dtypes.is_float(dtype):
        g.require_opset(12)
    name = {"Max": "Or", "Min": "And"}[op_type] if dtype == dtypes.BOOL else op_type
    return g.multi(name, 1, to_value(g, a, dtype), to_value(g, b, dtype))[0]


def _extreme(name: str, function: np.ufunc, op_type: str, alias: str) -> Rule:
    def convert(g: Site, a: Term, b: Term) -> Replacement:
        return extreme(g, op_type, result_type(a, b), a, b)

    return aten(name, lambda a, b: evaluate(function, result_type(a, b), a, b), alias)(convert)


def _clamp(x: Array, low: Given | None, high: Given | None) -> Array:
    dtype = result_type(*(each for each in (x, low, high) if each is not None))
    bounds: Any = [None if each is None else to_array(each, dtype) for each in (low, high)]
    return to_array(np.clip(to_array(x, dtype), *bounds), dtype)


@aten("clamp", _clamp, "clip")
def clamp(g: Site, x: Value, low: Term | None, high: Term | None) -> Replacement:
    require(low is not None or high is not None, "it has neither bound")
    dtype = result_type(*(each for each in (x, low, high) if each is not None))
    for op_type, bound in (("Max", low), ("Min", high)):
        x = x if bound is None else extreme(g, op_type, dtype, x, bound)
    return x


@aten("hardtanh", lambda x, *bounds: _clamp(x, *(to_array(each, x.dtype) for each in bounds)))
def hardtanh(g: Site, x: Value, low: Term, high: Term) -> Replacement:
    """Unlike `clamp`, it converts the bounds to the tensor's dtype."""
    return extreme(g, "Min", g.dtype(x), extreme(g, "Max", g.dtype(x), x, low), high)


def _where(condition: Array, a: Given, b: Given) -> Array:
    dtype = result_type(a, b)
    return np.where(condition, to_array(a, dtype), to_array(b, dtype))


@aten("where", _where)
def where(g: Site, condition: Value, a: Term, b: Term) -> Replacement:
    dtype, condition = result_type(a, b), g.cast(condition, dtypes.BOOL)
    chosen, other = to_value(g, a, dtype), to_value(g, b, dtype)
    if may_hold_negative_zero(g, chosen):
        return select_exactly(g, condition, chosen, other)
    return g.Where(condition, chosen, other)


RULES = [
    _summing("add", subtracts=False),
    _summing("sub", subtracts=True),
    _summing("rsub", subtracts=True, is_reversed=True),
    _comparison("eq", np.equal, lambda g, x, y: g.Equal(x, y)),
    _comparison("ne", np.not_equal, lambda g, x, y: g.Not(g.Equal(x, y))),
    _comparison("lt", np.less, lambda g, x, y: g.Less(x, y)),
    _comparison("gt", np.greater, lambda g, x, y: g.Greater(x, y)),
    _comparison("le", np.less_equal, _at_most),
    _comparison("ge", np.greater_equal, lambda g, x, y: _at_most(g, y, x)),
    _logical("logical_and", np.logical_and, "And"),
    _logical("logical_or", np.logical_or, "Or"),
    _logical("logical_xor", np.logical_xor, "Xor"),
    _bitwise("and", np.bitwise_and),
    _bitwise("or", np.bitwise_or),
    _bitwise("xor", np.bitwise_xor),
    _extreme("maximum", np.maximum, "Max", "clamp_min"),
    _extreme("minimum", np.minimum, "Min", "clamp_max"),
]

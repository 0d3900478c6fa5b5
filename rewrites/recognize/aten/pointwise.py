"""Functions of one tensor, element by element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opwright.graph import gelu
from opwright.graph.builder import Decline, Value
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.shapes import require
from opwright.rewrites.engine.rule import Replacement, Rule, Site
from opwright.rewrites.recognize.aten.arithmetic import extreme
from opwright.rewrites.recognize.aten.layout import axis_of
from opwright.rewrites.recognize.aten.promotion import (
    as_float,
    evaluate,
    scalar_type,
    to_array,
    to_value,
    working_type,
    write,
)
from opwright.rewrites.recognize.aten.table import aten

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _real(
    name: str, function: Callable[..., Any], make: Callable[[Site, Value], Value] | None = None
) -> Rule:
    """A function that turns integers into float32. By default ONNX has it under the same name."""

    def convert(g: Site, x: Value) -> Replacement:
        dtype = as_float(g.dtype(x))
        if make is None:
            return g.multi(name.title(), 1, g.cast(x, dtype))
        return write(g, lambda wide: make(g, wide), dtype, x)

    return aten(name, lambda x: evaluate(function, as_float(x.dtype), x))(convert)


def _rounding(name: str, function: Callable[..., Any]) -> Rule:
    def convert(g: Site, x: Value) -> Replacement:
        return g.multi(name.title(), 1, x) if dtypes.is_float(g.dtype(x)) else x

    return aten(name, lambda x: evaluate(function, x.dtype, x))(convert)


RULES = [
    _real("cos", np.cos),
    _real("erf", _erf),
    _real("exp", np.exp),
    _real("log", np.log),
    _real("reciprocal", np.reciprocal),
    _real("rsqrt", lambda x: 1 / np.sqrt(x), lambda g, x: g.Reciprocal(g.Sqrt(x))),
    # onnxruntime's Sigmoid gives 0 for a result below about 1e-8.
    _real("sigmoid", _sigmoid, lambda g, x: g.Reciprocal(g.Add(g.Exp(g.Neg(x)), 1))),
    _real("silu", lambda x: x * _sigmoid(x), lambda g, x: g.Mul(x, g.Sigmoid(x))),
    _real("sin", np.sin),
    _real("sqrt", np.sqrt),
    _real("tanh", np.tanh),
    _rounding("ceil", np.ceil),
    _rounding("floor", np.floor),
    _rounding("round", np.round),
]


@aten("abs", np.abs)
def absolute(g: Site, x: Value) -> Replacement:
    return g.Abs(x)


@aten("neg", np.negative)
def neg(g: Site, x: Value) -> Replacement:
    require(g.dtype(x) != dtypes.BOOL, "a bool tensor cannot be negated")
    return g.Sub(0, x) if g.dtype(x).kind == "u" else g.Neg(x)


@aten("relu", lambda x: evaluate(np.maximum, x.dtype, x, 0))
def relu(g: Site, x: Value) -> Replacement:
    return g.Relu(x) if dtypes.is_float(g.dtype(x)) else extreme(g, "Max", g.dtype(x), x, 0)


@aten("leaky_relu", lambda x, slope: evaluate(lambda v: np.where(v > 0, v, v * slope), x.dtype, x))
def leaky_relu(g: Site, x: Value, negative_slope: float) -> Replacement:
    if g.dtype(x) == dtypes.FLOAT64:  # LeakyRelu's slope is a float32
        return g.Where(g.Greater(x, 0), x, g.Mul(x, negative_slope))
    return g.LeakyRelu(x, alpha=negative_slope)


@aten("gelu", lambda x, form: evaluate(lambda v: gelu.reference(v, form), x.dtype, x))
def gelu_by_form(g: Site, x: Value, approximate: str) -> Replacement:
    return write(g, lambda v: gelu.write(g, v, approximate), g.dtype(x), x)


@aten("relu6", lambda x: evaluate(np.clip, x.dtype, x, 0, 6))
def relu6(g: Site, x: Value) -> Replacement:
    return extreme(g, "Min", g.dtype(x), extreme(g, "Max", g.dtype(x), x, 0), 6)


@aten("square", lambda x: evaluate(np.square, dtypes.INT64 if x.dtype == bool else x.dtype, x))
def square(g: Site, x: Value) -> Replacement:
    x = g.cast(x, dtypes.INT64) if g.dtype(x) == dtypes.BOOL else x
    return g.Mul(x, x)


def _glu(x: Array, dim: int) -> Array:
    return evaluate(lambda a, b: a * _sigmoid(b), x.dtype, *np.split(x, 2, dim))


@aten("glu", _glu)
def glu(g: Site, x: Value, dim: int) -> Replacement:
    axis = axis_of(g, x, dim)
    half = g.Div(g.size(x, axis), 2)
    halves = g.split(x, g.Concat(half, half, axis=0), axis, 2)
    return write(g, lambda a, b: g.Mul(a, g.Sigmoid(b)), g.dtype(x), *halves)


def _softplus(x: Array, beta: float, threshold: float) -> Array:
    return evaluate(
        lambda v: np.where(v * beta > threshold, v, np.log1p(np.exp(v * beta)) / beta), x.dtype, x
    )


@aten("softplus", _softplus)
def softplus(g: Site, x: Value, beta: float, threshold: float) -> Replacement:
    def make(v: Value) -> Value:
        scaled = g.Mul(v, beta)
        smooth = g.Softplus(scaled)
        if threshold > math.log(np.finfo(g.dtype(v)).max):
            # PyTorch's exp overflows below such a threshold, and its result is then infinite.
            smooth = g.Where(g.Equal(g.Exp(scaled), math.inf), math.inf, smooth)
        return g.Where(g.Greater(scaled, threshold), v, g.Div(smooth, beta))

    return write(g, make, g.dtype(x), x)


def _elu(x: Array, alpha: float, scale: float, input_scale: float) -> Array:
    return evaluate(
        lambda v: scale * np.where(v > 0, v, alpha * np.expm1(v * input_scale)), x.dtype, x
    )


@aten("elu", _elu)
def elu(g: Site, x: Value, alpha: float, scale: float, input_scale: float) -> Replacement:
    def make(v: Value) -> Value:
        below = g.Mul(g.Sub(g.Exp(g.Mul(v, input_scale)), 1), alpha)
        return g.Mul(g.Where(g.Greater(v, 0), v, below), scale)

    return write(g, make, g.dtype(x), x)


@aten("isinf", lambda x: np.isinf(to_array(x, dtypes.FLOAT64)))
def isinf(g: Site, x: Value) -> Replacement:
    return g.IsInf(g.cast(x, working_type(as_float(g.dtype(x)))))


@aten("logical_not", np.logical_not, "__not__")
def logical_not(g: Site, x: Value) -> Replacement:
    return g.Not(g.cast(x, dtypes.BOOL))


@aten("bitwise_not", np.invert)
def bitwise_not(g: Site, x: Value) -> Replacement:
    dtype = g.dtype(x)
    require(not dtypes.is_float(dtype), "bitwise operators do not take floats")
    return g.Not(x) if dtype == dtypes.BOOL else g.Sub(to_value(g, -1, dtype), x)


@aten("isnan", lambda x: x != x)
def isnan(g: Site, x: Value) -> Replacement:
    return g.IsNaN(g.cast(x, as_float(g.dtype(x))))


# ONNX values have no storage or strides, so copies and changes of memory layout do nothing.
@aten(
    "clone",
    lambda x: x,
    "contiguous",
    "detach",
    "alias",
    "lift_fresh",
    "resolve_conj",
    "resolve_neg",
)
def clone(g: Site, x: Value) -> Replacement:
    return x


@aten("dropout", lambda x, *_: x, "feature_dropout", "alpha_dropout")
def dropout(g: Site, x: Value, p: float, train: bool) -> Replacement:
    if train and p:
        raise Decline("it is in training mode")
    return x


@aten("type_as", lambda x, other: to_array(x, other.dtype))
def type_as(g: Site, x: Value, other: Value) -> Replacement:
    return g.cast(x, g.dtype(other))


def _to(x: Array, code: int | None, other: Array | None) -> Array:
    return to_array(x, scalar_type(code, (x if other is None else other).dtype))


@aten("to", _to)
def to(g: Site, x: Value, dtype: int | None, other: Value | None) -> Replacement:
    return g.cast(x, scalar_type(dtype, g.dtype(other or x)))

"""Gelu: what it means, and how it is written in ONNX. Sessions import this without onnx."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.shapes import require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

# The tanh form takes tanh(TANH_SLOPE * (x + TANH_CUBIC * x**3)) for erf(x / sqrt(2)).
TANH_SLOPE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
FORMS = ("none", "tanh")
_FIRST_OPSET = 20


def normal_tail(x: Array) -> Array:
    """The chance that a standard normal variable is above x."""
    tail: Array = np.vectorize(math.erfc, [np.float64])(x / math.sqrt(2)) / 2
    return tail


def reference(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        return np.asarray(x / 2 * (1 + np.tanh(TANH_SLOPE * (x + TANH_CUBIC * x**3))))
    return np.asarray(x * normal_tail(-x))


def write(g: Builder, x: Value, approximate: str) -> Value:
    """With one node where the model's opset has it."""
    require(approximate in FORMS, "the approximation is unknown")
    if g.opset >= _FIRST_OPSET:
        return g.Gelu(x, approximate=approximate)
    return write_primitives(g, x, approximate)


def write_primitives(g: Builder, given: Value, approximate: str) -> Value:
    """In a spelling that onnxruntime fuses again. 16-bit floats are computed in float32."""
    x = g.cast(given, dtypes.FLOAT32) if g.dtype(given).itemsize == 2 else given
    if approximate == "none":
        step = g.Erf(g.Div(x, math.sqrt(2)))
    else:
        cubic = g.Add(x, g.Mul(g.Pow(x, 3.0), TANH_CUBIC))
        step = g.Tanh(g.Mul(cubic, TANH_SLOPE))
    return g.cast(g.Mul(g.Mul(x, 0.5), g.Add(step, 1)), g.dtype(given))

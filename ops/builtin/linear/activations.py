"""The activations that Linear can apply: what each means, and how it is written in ONNX."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from opwright.models.dtypes import Array

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

# The tanh form of Gelu takes tanh(TANH_SLOPE * (x + TANH_CUBIC * x**3)) for erf(x / sqrt(2)).
TANH_SLOPE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715

Name = Literal["none", "relu", "gelu", "gelu_tanh", "silu"]


class Activation(NamedTuple):
    reference: Callable[[Array], Array]
    decompose: Callable[[Builder, Value], Value]


def normal_tail(x: Array) -> Array:
    """The chance that a standard normal variable is above x."""
    tail: Array = np.vectorize(math.erfc, [np.float64])(x / math.sqrt(2)) / 2
    return tail


def gelu_from_primitives(g: Builder, x: Value, approximate: str) -> Value:
    """Spelt so that onnxruntime fuses it again."""
    if approximate == "none":
        step = g.Erf(g.Div(x, math.sqrt(2)))
    else:
        cubic = g.Add(x, g.Mul(g.Pow(x, 3.0), TANH_CUBIC))
        step = g.Tanh(g.Mul(cubic, TANH_SLOPE))
    return g.Mul(g.Mul(x, 0.5), g.Add(step, 1))


def _gelu(g: Builder, x: Value, approximate: str) -> Value:
    if g.opset >= 20:
        return g.Gelu(x, approximate=approximate)
    return gelu_from_primitives(g, x, approximate)


ACTIVATIONS: dict[Name, Activation] = {
    "none": Activation(lambda x: x, lambda g, x: x),
    "relu": Activation(lambda x: np.maximum(x, 0), lambda g, x: g.Relu(x)),
    "gelu": Activation(lambda x: x * normal_tail(-x), lambda g, x: _gelu(g, x, "none")),
    "gelu_tanh": Activation(
        lambda x: x / 2 * (1 + np.tanh(TANH_SLOPE * (x + TANH_CUBIC * x**3))),
        lambda g, x: _gelu(g, x, "tanh"),
    ),
    "silu": Activation(lambda x: x / (1 + np.exp(-x)), lambda g, x: g.Mul(x, g.Sigmoid(x))),
}

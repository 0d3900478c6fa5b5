"""The activations that LinearLayer can apply: what each means, and how it is written in ONNX."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from opwright.graph import gelu
from opwright.models.dtypes import Array

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

Name = Literal["none", "relu", "gelu", "gelu_tanh", "silu"]


class Activation(NamedTuple):
    reference: Callable[[Array], Array]
    decompose: Callable[[Builder, Value], Value]


def _gelu(form: str) -> Activation:
    return Activation(lambda x: gelu.reference(x, form), lambda g, x: gelu.write(g, x, form))


ACTIVATIONS: dict[Name, Activation] = {
    "none": Activation(lambda x: x, lambda g, x: x),
    "relu": Activation(lambda x: np.maximum(x, 0), lambda g, x: g.Relu(x)),
    "gelu": _gelu("none"),
    "gelu_tanh": _gelu("tanh"),
    "silu": Activation(lambda x: x / (1 + np.exp(-x)), lambda g, x: g.Mul(x, g.Sigmoid(x))),
}

"""Erf, and Gelu, which is made from it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value, ValueLike
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.interpreter import evaluate_node
from opwright.ops.builtin.linear.activations import ACTIVATIONS, gelu_from_primitives
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import widened


def gelu(g: Builder, x: Value, approximate: str) -> Value:
    """With one standard node where the model's opset has it."""
    return g.Gelu(x, approximate=approximate) if g.opset >= 20 else _gelu(g, x, approximate)


def _gelu(g: Builder, given: Value, approximate: str) -> Value:
    if approximate not in ("none", "tanh"):
        raise Decline(f"its approximation is {approximate!r}")
    return g.cast(gelu_from_primitives(g, widened(g, given), approximate), g.dtype(given))


def _reference(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    """ONNX's own evaluator takes Erf in float32, whatever the type."""
    (x,) = inputs
    if node.attributes.get_string("approximate", "none") != "none":
        return evaluate_node(node, inputs, {"": 20})
    exact = (
        np.vectorize(math.erf, [float]) if node.op_type == "Erf" else ACTIVATIONS["gelu"].reference
    )
    return [np.asarray(exact(x.astype(float))).astype(x.dtype)]


@rule(Stage.LOWER, "Gelu", reference=_reference)
def gelu_as_primitives(g: Site, node: ir.Node) -> Replacement:
    """Write Gelu with Erf or Tanh."""
    return _gelu(g, operands(node, 1)[0], node.attributes.get_string("approximate", "none"))


@rule(Stage.LOWER, "Erf", reference=_reference)
def erf_as_series(g: Site, node: ir.Node) -> Replacement:
    """Write Erf as a Chebyshev series, for a type or a target that has no kernel."""
    (given,) = operands(node, 1)
    if not dtypes.is_float(g.dtype(given)):
        return None
    x = widened(g, given)
    # Past the end, the result rounds to 1.
    end, degree = (6, 38) if g.dtype(x) == dtypes.FLOAT64 else (4, 17)

    def over_x(position: Any) -> Any:
        sizes = end * np.sqrt((position + 1) / 2)
        return np.array([math.erf(size) / size for size in sizes])

    first, *rest = np.polynomial.chebyshev.chebinterpolate(over_x, degree).tolist()
    twice = g.Sub(g.Mul(g.Mul(x, x), 4 / end**2), 2)
    last: ValueLike = rest.pop()
    before: ValueLike = 0
    for coefficient in reversed(rest):  # Clenshaw's recurrence
        last, before = g.Sub(g.Add(g.Mul(twice, last), coefficient), before), last
    series = g.Sub(g.Add(g.Mul(g.Mul(twice, 0.5), last), first), before)
    result = g.Where(g.Greater(g.Abs(x), end), g.Sign(x), g.Mul(x, series))
    return g.cast(result, g.dtype(given))

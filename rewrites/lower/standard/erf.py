"""Erf, and Gelu, which is made from it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph import gelu
from opwright.graph.builder import Decline, ValueLike
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import widened
from opwright.rewrites.lower.standard.elementwise import polynomial


def _reference(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    """ONNX's own evaluator takes Erf in float32, whatever the type."""
    (x,) = inputs
    if node.op_type == "Erf":
        return [np.vectorize(math.erf, [float])(x.astype(float)).astype(x.dtype)]
    form = node.attributes.get_string("approximate", "none")
    return [gelu.reference(x.astype(float), form).astype(x.dtype)]


@rule(Stage.LOWER, "Gelu", reference=_reference)
def gelu_as_primitives(g: Site, node: ir.Node) -> Replacement:
    """Write Gelu with Erf or Tanh."""
    if (form := node.attributes.get_string("approximate", "none")) not in gelu.FORMS:
        raise Decline(f"its approximation is {form!r}")
    return gelu.write_primitives(g, operands(node, 1)[0], form)


@rule(Stage.LOWER, "Erf", order=Order.FIRST)
def erf_as_tanh(g: Site, node: ir.Node) -> Replacement:
    """Write Erf as the Tanh of a polynomial, which keeps its digits in float16 arithmetic."""
    (given,) = operands(node, 1)
    if not g.target.computes_in_float16 or g.dtype(given) not in (dtypes.FLOAT16, dtypes.FLOAT32):
        return None
    # A least-squares fit of atanh(erf(x)) / x, weighted by its effect on the result.
    end, points = 4, np.linspace(0.01, 4, 400)
    erf = np.array([math.erf(each) for each in points])
    weights = points * (1 - erf**2)
    terms = np.polynomial.polynomial.polyfit(
        (points / end) ** 2, np.arctanh(erf) / points, 6, w=weights
    )
    x = g.Clip(widened(g, given), -end, end)
    series = polynomial(g, g.Mul(g.Mul(x, x), 1 / end**2), terms.tolist())
    return g.cast(g.Tanh(g.Mul(x, series)), g.dtype(given))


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

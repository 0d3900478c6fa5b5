"""Element-wise ops that came late to ONNX."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Value, ValueLike
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import again, is_asked_for, widened

# The next two use a series near zero. The shorter way, which corrects for the rounding of 1 + x,
# is undone by runtimes that simplify (1 + x) - 1 to x.


@rule(Stage.LOWER, "Log1p")
def log1p_as_primitives(g: Site, node: ir.Node) -> Replacement:
    """Write Log1p with Log, and with a series where 1 + x would lose digits."""
    (given,) = operands(node, 1)
    x = widened(g, given)
    terms = 10 if g.dtype(x) == dtypes.FLOAT64 else 5
    # log(1 + x) = 2 atanh(s), where s = x / (2 + x)
    divisor = g.Add(x, 2)
    s = g.Div(x, divisor)
    series = polynomial(g, g.Mul(s, s), [2 / (2 * power + 1) for power in range(terms)])
    near_zero = g.Mul(x, g.Div(series, divisor))
    result = g.Where(g.Greater(g.Abs(x), 0.25), g.Log(g.Add(x, 1)), near_zero)
    return g.cast(result, g.dtype(given))


@rule(Stage.LOWER, "Expm1")
def expm1_as_primitives(g: Site, node: ir.Node) -> Replacement:
    """Write Expm1 with Exp, and with a series where subtracting 1 would lose digits."""
    return expm1(g, *operands(node, 1))


def expm1(g: Builder, given: Value) -> Value:
    x = widened(g, given)
    terms = 15 if g.dtype(x) == dtypes.FLOAT64 else 8
    series = polynomial(g, x, [1 / math.factorial(power + 1) for power in range(terms)])
    result = g.Where(g.Greater(g.Abs(x), 0.5), g.Sub(g.Exp(x), 1), g.Mul(x, series))
    return g.cast(result, g.dtype(given))


def polynomial(g: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result: ValueLike = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = g.Add(g.Mul(x, result), coefficient)
    assert isinstance(result, Value)
    return result


@rule(Stage.LOWER, "Mod")
def floored_mod_of_floats(g: Site, node: ir.Node) -> Replacement:
    """Take a floored remainder of floats from the truncated one."""
    x, y = operands(node, 2)
    if node.attributes.get_int("fmod", 0) or not dtypes.is_float(g.dtype(x)):
        return None
    remainder = g.Mod(x, y, fmod=1)
    has_other_sign = g.Less(g.Mul(g.Sign(remainder), g.Sign(y)), 0)
    return g.Where(has_other_sign, g.Add(remainder, y), remainder)


@rule(Stage.LOWER, "Pow")
def exponent_as_float(g: Site, node: ir.Node) -> Replacement:
    """Give a constant exponent the type of its float base, where that holds it exactly."""
    base, exponent = operands(node, 2)
    dtype, known = g.dtype(base), g.constant(exponent)
    if known is None or known.dtype == dtype or not dtypes.is_float(dtype):
        return None
    with np.errstate(over="ignore"):
        converted = known.astype(dtype)
    return g.Pow(base, converted) if converted.tolist() == known.tolist() else None


@rule(Stage.LOWER, "Div", "Mul", "Sub")
def hide_from_fusion(g: Site, node: ir.Node) -> Replacement:
    """Negate the operands of a node that the target would fuse into a faulty kernel."""
    if not is_asked_for(g, node, "hide-from-fusion"):
        return None
    left, right = operands(node, 2)
    if node.op_type == "Sub":
        return g.Add(left, g.Neg(right))
    return again(g, node, [g.Neg(left), g.Neg(right)])


@rule(Stage.LOWER, "Cast")
def wrap_before_casting(g: Site, node: ir.Node) -> Replacement:
    """Drop an integer's high bits before a Cast to 8 or 16, for a target that saturates."""
    if not is_asked_for(g, node, "wrap-before-casting"):
        return None
    dtype = g.dtype(node.outputs[0])
    wide, lowest = g.cast(operands(node, 1)[0], dtypes.INT64), int(np.iinfo(dtype).min)
    return g.cast(g.Add(g.Mod(g.Sub(wide, lowest), 256**dtype.itemsize), lowest), dtype)

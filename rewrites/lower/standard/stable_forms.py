"""Ops whose function bodies overflow or cancel where the ops themselves do not.

The rules come late, so that a target's own kernel in a wider type is tried first.
"""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import optional_inputs, settings, widened
from opwright.rewrites.lower.standard.elementwise import expm1
from opwright.rewrites.lower.standard.norms import standardize

_SELU = {"alpha": 1.67326319217681884765625, "gamma": 1.05070102214813232421875}


@rule(Stage.LOWER, "Softplus", order=Order.LATE)
def softplus_without_overflow(g: Site, node: ir.Node) -> Replacement:
    """Write Softplus as max(x, 0) + log(1 + exp(-|x|))."""
    (x,) = operands(node, 1)
    small = g.Exp(g.Neg(g.Abs(x)))
    rounded = g.Add(small, 1)
    # Add back what that sum rounded away, which is the whole result for a very negative x.
    # Abs keeps runtimes from simplifying (small + 1) - 1.
    lost = g.Sub(small, g.Sub(g.Abs(rounded), 1))
    return g.Add(g.Max(x, 0), g.Add(g.Log(rounded), lost))


@rule(Stage.LOWER, "Celu", "Elu", "Selu", order=Order.LATE)
def elu_without_cancellation(g: Site, node: ir.Node) -> Replacement:
    """Write Elu, Celu and Selu so that they keep their digits near zero."""
    (given,) = operands(node, 1)
    x = widened(g, given)
    factors = settings(node, **(_SELU if node.op_type == "Selu" else {"alpha": 1}))
    exponent = g.Div(x, factors["alpha"]) if node.op_type == "Celu" else x
    result = g.Where(g.Less(x, 0), g.Mul(expm1(g, exponent), factors["alpha"]), x)
    if node.op_type == "Selu":
        result = g.Mul(result, factors["gamma"])
    return g.cast(result, g.dtype(given))


@rule(Stage.LOWER, "ReduceLogSumExp", order=Order.LATE)
def log_sum_exp_without_overflow(g: Site, node: ir.Node) -> Replacement:
    """Write ReduceLogSumExp with the largest value taken out of the exponents."""
    (given,) = operands(node, 1)
    x = _as_float(g, given)
    # An infinite shift would turn an infinite value into NaN.
    end = float(np.finfo(g.dtype(x)).max)
    shift = g.Max(g.Min(_reduced(g, node, "ReduceMax", x, keepdims=1), end), -end)
    total = _reduced(g, node, "ReduceSum", g.Exp(g.Sub(x, shift)))
    if not node.attributes.get_int("keepdims", 1):
        shift = _reduced(g, node, "ReduceMax", shift)
    return g.cast(g.Add(g.Log(total), shift), g.dtype(given))


@rule(Stage.LOWER, "ReduceL2", order=Order.LATE)
def l2_norm_in_a_wide_type(g: Site, node: ir.Node) -> Replacement:
    """Write ReduceL2 with its squares and their root in a type that holds them."""
    (given,) = operands(node, 1)
    x = _as_float(g, given)
    return g.cast(g.Sqrt(_reduced(g, node, "ReduceSum", g.Mul(x, x))), g.dtype(given))


def _as_float(g: Builder, x: Value) -> Value:
    return widened(g, x) if dtypes.is_float(g.dtype(x)) else g.cast(x, dtypes.FLOAT64)


def _reduced(g: Builder, node: ir.Node, op_type: str, x: Value, **overrides: int) -> Value:
    """Another reduction over the node's axes."""
    attributes = attribute_values(node) | overrides
    axes = attributes.pop("axes", None) or optional_inputs(node, 1, 2)[0]
    return g.multi(op_type, 1, x, axes, **attributes)[0]


@rule(Stage.LOWER, "GroupNormalization", order=Order.LATE)
def group_norm_in_two_passes(g: Site, node: ir.Node) -> Replacement:
    """Write GroupNormalization with the mean subtracted before the variance is taken."""
    x, scale, bias = operands(node, 3)
    given = settings(node, num_groups=None, epsilon=1e-5, stash_type=1)
    if given["num_groups"] is None:
        raise Decline("it lacks num_groups")
    wide = g.cast(x, dtypes.FLOAT64) if given["stash_type"] == ir.DataType.DOUBLE else widened(g, x)
    groups = g.Reshape(wide, [0, given["num_groups"], -1])
    rows = standardize(g, groups, [2], given["epsilon"], centres=True).output
    if g.opset >= 21:  # where the weights are per channel instead of per group
        rows = g.Reshape(rows, g.Concat([0], g.size(x, 1), [-1], axis=0))
    scale, bias = (g.Unsqueeze(g.cast(each, g.dtype(wide)), [1]) for each in (scale, bias))
    return g.cast(g.Reshape(g.Add(g.Mul(rows, scale), bias), g.Shape(x)), g.dtype(x))


@rule(Stage.LOWER, "MeanVarianceNormalization", order=Order.LATE)
def mean_variance_norm_in_two_passes(g: Site, node: ir.Node) -> Replacement:
    """Write MeanVarianceNormalization with the mean subtracted before the variance is taken."""
    (x,) = operands(node, 1)
    given = settings(node, axes=[0, 2, 3], epsilon=1e-9)
    wide, axes = widened(g, x), list(given["axes"]) or None
    centred = g.Sub(wide, g.ReduceMean(wide, axes))
    deviation = g.Sqrt(g.ReduceMean(g.Mul(centred, centred), axes))
    return g.cast(g.Div(centred, g.Add(deviation, given["epsilon"])), g.dtype(x))


@rule(Stage.LOWER, "Range", order=Order.LATE)
def range_counted_in_integers(g: Site, node: ir.Node) -> Replacement:
    """Count the steps of an integer Range exactly, where its body would divide in float32."""
    dtype = g.dtype(operands(node, 1)[0])
    if dtype.kind != "i" or g.constant(operands(node, 3)[2]) in (1, -1):
        return None
    start, limit, delta = (g.cast(each, dtypes.INT64) for each in operands(node, 3))
    direction = g.Where(g.Less(delta, 0), -1, 1)
    span, stride = g.Mul(g.Sub(limit, start), direction), g.Mul(delta, direction)
    count = g.Where(g.Greater(span, 0), g.Add(g.Div(g.Sub(span, 1), stride), 1), 0)
    return g.cast(g.Add(start, g.Mul(g.Range(0, count, 1), delta)), dtype)

"""Tests for a mask's infinities, on a target that has none."""

import functools
import math

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import describe, op_name
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.targets.huge_values import MOVING, Holds, holds, softmax_before
from opwright.rewrites.targets.overflowing_masks import data_inputs

_DEEPEST = 64
_LEAST_EXPONENT = -87.5


@rule(Stage.LOWER, "IsNaN", order=Order.FIRST)
def find_masked_rows(g: Site, node: ir.Node) -> Replacement:
    """Find the rows that a Softmax makes NaN from its mask, where the target has no infinity."""
    softmax = softmax_before(node)
    if softmax is None or not g.target.computes_in_float16:
        return None
    (logits,), (weights,) = operands(softmax, 1), operands(node, 1)
    if Holds.INFINITE not in holds(logits, g.facts):
        return None
    rank = g.rank(logits)
    axis = softmax.attributes.get_int("axis", -1 if g.opset >= 13 else 1) % rank
    axes = [axis] if g.opset >= 13 else list(range(axis, rank))
    marks = g.with_rank(_marks(g, logits, -math.inf, reads_data=False), rank)
    is_masked = g.Greater(g.ReduceMin(marks, axes), 0)
    # Other runtimes may still meet a NaN that does not come from the mask.
    return g.Expand(g.Or(is_masked, g.IsNaN(g.ReduceSum(weights, axes))), g.Shape(weights))


@rule(Stage.LOWER, "Equal", "IsInf", order=Order.FIRST)
def find_masked_elements(g: Site, node: ir.Node) -> Replacement:
    """Test for a mask's huge constant by following the mask, where the target would saturate it."""
    x, *others = sorted(operands(node, len(node.inputs)), key=lambda each: bool(each.const_value))
    if not g.target.computes_in_float16 or not holds(x, g.facts) & Holds.HUGE:
        return None
    if node.op_type == "IsInf":
        signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
        numbers = [end for name, end in signs.items() if node.attributes.get_int(name, 1)]
    elif (known := g.constant(others[0], 1)) is not None and known.size:
        numbers = [float(known.item())]
    else:
        return None
    if not numbers:
        return None
    marks = functools.reduce(g.Max, (_marks(g, x, each, reads_data=True) for each in numbers))
    return g.Expand(g.Greater(marks, 0), g.Shape(x))


@rule(Stage.LOWER, "Exp", order=Order.LAST)
def clip_before_exp(g: Site, node: ir.Node) -> Replacement:
    """Give 0 in place of an Exp that is below every normal float32, where the target's is wrong."""
    objection = g.target.objection(node, g.facts)
    if objection is None or objection.only_rule != clip_before_exp.name:
        return None
    (x,) = operands(node, 1)
    return g.Where(g.Less(x, _LEAST_EXPONENT), 0, g.Exp(g.Max(x, _LEAST_EXPONENT)))


def _marks(g: Site, value: Value, number: float, reads_data: bool, depth: int = 0) -> Value:
    """1 where `value` is `number` and 0 elsewhere, in a shape that broadcasts to its own.

    Without `reads_data`, only the elements that come from constants are looked at.
    """
    node, found = value.producer(), holds(value, g.facts)
    if is_constant(value, g.facts) or (reads_data and not found & Holds.HUGE):
        return g.cast(g.Equal(value, number), dtypes.FLOAT32)
    if not found & Holds.HUGE:
        return g.const(0.0)
    assert node is not None
    op, inputs = op_name(node), data_inputs(node)
    if depth > _DEEPEST:
        raise Decline(f"its mask is over {_DEEPEST} nodes away")

    def marks_of(each: Value) -> Value:
        return _marks(g, each, number, reads_data, depth + 1)

    if op == "Where":
        return g.Where(node.inputs[0], *map(marks_of, inputs))
    if op in MOVING and node.attributes.get_string("reduction", "none") == "none":
        whole = {each: g.Expand(marks_of(each), g.Shape(each)) for each in inputs}
        moved = [each and whole.get(each, each) for each in node.inputs]
        results = g.emit("", op, moved, list(node.attributes.values()), len(node.outputs))
        return results[node.outputs.index(value)]
    # Huge finite numbers might add up to an infinity, or be scaled or cast to one.
    finite = sum(Holds.FINITE in holds(each, g.facts) for each in inputs)
    factor = g.constant(inputs[-1], 1)
    is_scaled = op in ("Div", "Mul") and factor is not None and (factor > 0).all()
    if math.isinf(number) and not finite and (op == "Cast" or is_scaled):
        return marks_of(inputs[0])
    if math.isinf(number) and finite < 2 and op == "Add":
        return g.Max(*map(marks_of, inputs))
    if number == -math.inf and op == "ReduceMax":
        moved = [g.Expand(marks_of(inputs[0]), g.Shape(inputs[0])), *node.inputs[1:]]
        return g.emit("", "ReduceMin", moved, list(node.attributes.values()), 1)[0]
    raise Decline(f"its mask cannot be followed through {describe(node)}")

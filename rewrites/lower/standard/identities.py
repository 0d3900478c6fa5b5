"""Simple ops in terms of others that give exactly the same values."""

import functools
import math

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.graph.removal import is_read
from opwright.models import dtypes
from opwright.rewrites.engine.rule import ANY_OP, Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import widened


@rule(Stage.LOWER, ANY_OP, order=Order.FIRST)
def fold_constant(g: Site, node: ir.Node) -> Replacement:
    """Replace a node whose small result is known with that result."""
    if node.op_type == "Constant" or len(node.outputs) != 1 or node.domain:
        return None
    if node.op_type in ("Shape", "Size"):
        return static_shape(g, node)
    known = g.constant(node.outputs[0])
    return None if known is None else g.const(known)


def static_shape(g: Site, node: ir.Node) -> Value | None:
    if (shape := g.shape(operands(node, 1)[0])) is None:
        return None
    shape = shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
    sizes = [size for size in shape if isinstance(size, int)]
    if len(sizes) < len(shape):
        return None
    return g.const(sizes if node.op_type == "Shape" else math.prod(sizes), dtypes.INT64)


@rule(Stage.LOWER, "Cast", "Dropout", "Identity", order=Order.FIRST)
def remove_no_op(g: Site, node: ir.Node) -> Replacement:
    """Remove an Identity, a Cast to the same type, or a Dropout that is not training."""
    (x,) = operands(node, 1)
    if node.op_type == "Identity":
        return None if node.outputs[0].is_graph_output() else x
    if node.op_type == "Cast":
        return x if x.dtype == node.attributes.get_int("to") else None
    ratio, is_training = (*node.inputs, None, None)[1:3]
    if is_training is not None and g.known(is_training) and g.constant(ratio) != 0:
        raise Decline("it is in training mode")
    masks = [
        g.Expand(np.array(True), g.Shape(x)) if is_read(each) else None for each in node.outputs[1:]
    ]
    return [x, *masks]


@rule(Stage.LOWER, "Round")
def round_by_floor(g: Site, node: ir.Node) -> Replacement:
    """Write Round with Floor, and send a tie to the even neighbour."""
    (x,) = operands(node, 1)
    below = g.Floor(x)
    rest, half = g.Sub(x, below), g.Mul(below, 0.5)
    is_odd = g.Less(g.Floor(half), half)
    goes_up = g.Or(g.Greater(rest, 0.5), g.And(g.Equal(rest, 0.5), is_odd))
    return g.Where(goes_up, g.Add(below, 1), below)


@rule(Stage.LOWER, "Relu")
def relu_as_max(g: Site, node: ir.Node) -> Replacement:
    """Write Relu as Max with zero."""
    return g.Max(*operands(node, 1), 0)


@rule(Stage.LOWER, "Clip")
def clip_as_max_and_min(g: Site, node: ir.Node) -> Replacement:
    """Write Clip as Max and Min."""
    (x,) = operands(node, 1)
    low, high = (*node.inputs, None, None)[1:3]
    # A bound that is left out is the end of the finite range, so it clips an infinity.
    ends = ml_dtypes.finfo(g.dtype(x)) if dtypes.is_float(g.dtype(x)) else None
    for op_type, name, given in (("Max", "min", low), ("Min", "max", high)):
        bound = given or node.attributes.get_float(name, getattr(ends, name, None))
        if bound is not None:
            (x,) = g.multi(op_type, 1, x, bound)
    return x


@rule(Stage.LOWER, "Max", "Min", order=Order.LATE)
def extreme_as_where(g: Site, node: ir.Node) -> Replacement:
    """Write Max or Min as a comparison and Where."""

    def pick(left: Value, right: Value) -> Value:
        is_left = g.Greater(left, right) if node.op_type == "Max" else g.Less(left, right)
        if dtypes.is_float(g.dtype(left)):
            is_left = g.Or(is_left, g.IsNaN(left))
        return g.Where(is_left, left, right)

    return functools.reduce(pick, operands(node, len(node.inputs)))


@rule(Stage.LOWER, "Mean", "Sum")
def sum_as_additions(g: Site, node: ir.Node) -> Replacement:
    """Write Sum or Mean with Add."""
    terms = operands(node, len(node.inputs))
    if node.op_type == "Sum" and len(terms) <= 2:
        return functools.reduce(g.Add, terms)
    # A partial sum may not fit 16 bits, although the result does.
    total = functools.reduce(g.Add, (widened(g, term) for term in terms))
    return g.cast(total if node.op_type == "Sum" else g.Div(total, len(terms)), g.dtype(terms[0]))


@rule(Stage.LOWER, "Abs", "Neg", "Reciprocal", "Sign")
def sign_as_arithmetic(g: Site, node: ir.Node) -> Replacement:
    """Write Abs, Neg, Reciprocal or Sign with arithmetic and comparisons."""
    (x,) = operands(node, 1)
    is_unsigned = g.dtype(x).kind == "u"
    if node.op_type == "Abs":
        return x if is_unsigned else g.Add(g.Max(x, g.Neg(x)), 0)  # the sum turns -0.0 into +0.0
    if node.op_type == "Sign":
        return (
            g.Min(x, 1)
            if is_unsigned
            else g.Where(g.Greater(x, 0), 1, g.Where(g.Less(x, 0), -1, x))
        )
    return g.Mul(x, -1) if node.op_type == "Neg" else g.Div(1, x)


@rule(Stage.LOWER, "IsInf", "IsNaN")
def classify_by_comparison(g: Site, node: ir.Node) -> Replacement:
    """Write IsInf or IsNaN with comparisons."""
    (x,) = operands(node, 1)
    if g.dtype(x) not in dtypes.FLOATS:
        return None
    g.require_opset(11)  # where Equal takes floats
    if node.op_type == "IsNaN":
        return g.Not(g.Equal(x, x))
    signs = {"detect_positive": math.inf, "detect_negative": -math.inf}
    tests = [g.Equal(x, end) for name, end in signs.items() if node.attributes.get_int(name, 1)]
    return functools.reduce(g.Or, tests) if tests else g.Less(x, x)


@rule(Stage.LOWER, "Or", "Xor")
def logic_with_and(g: Site, node: ir.Node) -> Replacement:
    """Write Or and Xor with And and Not."""
    left, right = operands(node, 2)
    if node.op_type == "Or":
        return g.Not(g.And(g.Not(left), g.Not(right)))
    return g.And(g.Or(left, right), g.Not(g.And(left, right)))


@rule(Stage.LOWER, "Mod", order=Order.LATE)
def mod_by_division(g: Site, node: ir.Node) -> Replacement:
    """Write an integer Mod with Div."""
    x, y = operands(node, 2)
    if g.dtype(x).kind not in "iu":
        return None
    known = g.constant(y)
    if g.dtype(x).kind == "i" and (known is None or (known == -1).any()):
        # Dividing the lowest integer by -1 traps, and 1 leaves the same remainder.
        y = g.Where(g.Equal(y, -1), 1, y)
    rest = g.Sub(x, g.Mul(g.Div(x, y), y))
    if node.attributes.get_int("fmod", 0) or g.dtype(x).kind == "u":
        return rest
    is_opposite = g.Where(g.Less(y, 0), g.Neg(rest), rest)
    return g.Where(g.Less(is_opposite, 0), g.Add(rest, y), rest)


@rule(Stage.LOWER, "GlobalAveragePool", "GlobalMaxPool")
def global_pool_as_reduction(g: Site, node: ir.Node) -> Replacement:
    """Write a global pooling as ReduceMean or ReduceMax."""
    (x,) = operands(node, 1)
    op_type = "ReduceMax" if node.op_type == "GlobalMaxPool" else "ReduceMean"
    return g.multi(op_type, 1, x, list(range(2, g.rank(x)))) if g.rank(x) > 2 else x


@rule(Stage.LOWER, "Cast", "Gather", "GatherND", order=Order.LAST)
def copy_last_result(g: Site, node: ir.Node) -> Replacement:
    """Copy a result with Max, for a target on which its node cannot end the model."""
    objection = g.target.objection(node, g.facts)
    if objection is None or objection.only_rule != copy_last_result.name:
        return None
    (inner,) = g.emit("", node.op_type, node.inputs, list(node.attributes.values()), 1)
    return g.Max(inner, inner)

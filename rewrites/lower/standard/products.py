"""Products and sums, for a target whose kernels for them take few integer types or shapes."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import again, if_it_runs, widened

# A sum of 2**31 digits of this size is still exact in float64.
_DIGIT = 2**22


@rule(Stage.LOWER, "MatMul", order=Order.LATE)
def product_as_sum(g: Site, node: ir.Node) -> Replacement:
    """Write a MatMul of integers or of two vectors with Mul and ReduceSum."""
    left, right = operands(node, 2)
    are_vectors = all(len(g.shape(each) or ()) == 1 for each in (left, right))
    if g.dtype(left).kind not in "iu" and not are_vectors:
        return None
    if g.rank(right) == 1:
        result = g.ReduceSum(g.Mul(widened(g, left), widened(g, right)), [-1], keepdims=0)
    else:
        columns = right if g.rank(left) == 1 else g.Unsqueeze(right, [-3])
        result = g.ReduceSum(g.Mul(g.Unsqueeze(left, [-1]), columns), [-2], keepdims=0)
    return if_it_runs(g, g.cast(result, g.dtype(left)), "Mul")


@rule(Stage.LOWER, "ReduceSum", order=Order.LATE)
def sum_digit_by_digit(g: Site, node: ir.Node) -> Replacement:
    """Sum int64 exactly, as three digits in float64."""
    (rest,) = operands(node, 1)
    if g.dtype(rest) != dtypes.INT64:
        return None
    total = g.const(0)
    for weight in (1, _DIGIT, _DIGIT**2):
        digit = rest
        if weight < _DIGIT**2:
            rest = g.Div(digit, _DIGIT)
            digit = g.Sub(digit, g.Mul(rest, _DIGIT))
        (part,) = again(g, node, [g.cast(digit, dtypes.FLOAT64), *node.inputs[1:]])
        total = g.Add(total, g.Mul(g.cast(part, dtypes.INT64), weight))
    return if_it_runs(g, total, "Add", "Div", "ReduceSum")

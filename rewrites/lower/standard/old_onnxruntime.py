"""Steering around the faults of older releases of onnxruntime."""

import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.matching import operands
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Order, Site, Stage, rule
from opwright.rewrites.targets.runtimes.onnxruntime import old_faults


@rule(Stage.LOWER, "MatMul", order=Order.FIRST)
def vector_as_column(g: Site, node: ir.Node) -> Value | None:
    """Multiply by a matrix of one column instead of by a vector."""
    if not old_faults.may_multiply_no_rows_by_a_vector(node):
        return None
    matrix, vector = operands(node, 2)
    return g.Squeeze(g.MatMul(matrix, g.Unsqueeze(vector, [1])), [g.rank(matrix) - 1])


@rule(Stage.LOWER, "ReverseSequence", order=Order.FIRST)
def reverse_at_least_one(g: Site, node: ir.Node) -> Value | None:
    """Reverse one element instead of none, which is the same."""
    if not old_faults.may_reverse_nothing(node):
        return None
    x, lengths = operands(node, 2)
    g.require_opset(12)
    return g.ReverseSequence(x, g.Max(lengths, 1), **attribute_values(node))


@rule(Stage.LOWER, "MatMul", order=Order.FIRST)
def separate_float64_product(g: Site, node: ir.Node) -> Value | None:
    """Put copies around a float64 MatMul, so that it is not fused with its neighbours."""
    objection = g.target.objection(node, g.facts)
    if objection is None or objection.reason != old_faults.FLOAT64_FUSION.objection.reason:
        return None
    # onnxruntime would remove an Identity.
    return g.Max(g.MatMul(*map(g.Max, operands(node, 2))))

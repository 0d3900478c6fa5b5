"""Where, on types for which a target has no kernel or gives a wrong result."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.ops.builtin.masked_fill.definition import may_hold_negative_zero, select_exactly
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule


@rule(Stage.LOWER, "Where")
def where_as_logic(g: Site, node: ir.Node) -> Replacement:
    """Write a Where on bool with And, Or and Not."""
    condition, chosen, other = operands(node, 3)
    if g.dtype(chosen) != dtypes.BOOL:
        return None
    if g.shape(chosen) == () and g.constant(chosen) is not None:
        return g.Or(condition, other) if g.known(chosen) else g.And(g.Not(condition), other)
    return g.Or(g.And(condition, chosen), g.And(g.Not(condition), other))


@rule(Stage.LOWER, "Where")
def where_keeping_negative_zero(g: Site, node: ir.Node) -> Replacement:
    """Keep the sign of a constant -0.0 that a Where chooses."""
    condition, chosen, other = operands(node, 3)
    if g.constant(chosen) is None or not may_hold_negative_zero(g, chosen):
        return None
    return select_exactly(g, condition, chosen, other)

"""ArgMax and ArgMin on 64-bit integers, and of the last among equals."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.ops.shapes import END
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule


@rule(Stage.LOWER, "ArgMax", "ArgMin", order=Order.LATE)
def position_by_comparison(g: Site, node: ir.Node) -> Replacement:
    """Find an int64 ArgMax or ArgMin as the place that equals the ReduceMax or ReduceMin."""
    (x,) = operands(node, 1)
    if g.dtype(x) != dtypes.INT64:
        return None
    reduction = node.op_type.replace("Arg", "Reduce")
    (extreme,) = g.multi(reduction, 1, x, [node.attributes.get_int("axis", 0)])
    is_extreme = g.Equal(x, extreme)
    if any(g.target.objection(each, g.facts) for each in g.nodes):
        return None
    return g.ArgMax(g.cast(is_extreme, dtypes.FLOAT32), **attribute_values(node))


@rule(Stage.LOWER, "ArgMax", "ArgMin", order=Order.LATE)
def last_position_from_the_end(g: Site, node: ir.Node) -> Replacement:
    """Find the last of equal extremes as the first one of the reversed axis."""
    (x,), given = operands(node, 1), attribute_values(node)
    if not given.pop("select_last_index", 0):
        return None
    axis = given.get("axis", 0)
    (position,) = g.multi(node.op_type, 1, g.Slice(x, [-1], [-END], [axis], [-1]), **given)
    return g.Sub(g.Sub(g.scalar(g.size(x, axis)), 1), position)

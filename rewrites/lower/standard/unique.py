"""Unique, for a runtime that fails on an empty input."""

import numpy as np
import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule


@rule(Stage.LOWER, "Unique", order=Order.FIRST)
def unique_with_a_spare_row(g: Site, node: ir.Node) -> Replacement:
    """Give a Unique of integers one more element, marked to sort last, and drop that again."""
    (x,), objection = operands(node, 1), g.target.objection(node, g.facts)
    if objection is None or not objection.runs or g.dtype(x).kind not in "iu":
        return None
    is_by_element = "axis" not in node.attributes or g.rank(x) == 1
    if not is_by_element or not node.attributes.get_int("sorted", 1):
        return None
    x = g.Reshape(x, [-1])
    marks = g.Concat(g.Mul(x, 0), np.ones(1, g.dtype(x)), axis=0)
    rows = g.stack([marks, g.Concat(x, np.zeros(1, g.dtype(x)), axis=0)], 1)
    distinct, *others = g.multi("Unique", len(node.outputs), rows, axis=0)
    return [g.Slice(each, [0], [-1], [0]) for each in (g.Gather(distinct, 1, axis=1), *others)]

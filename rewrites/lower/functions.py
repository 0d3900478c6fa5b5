"""Ops that ONNX defines in terms of others."""

import onnx_ir as ir

from opwright.ops.graph.builder import Decline
from opwright.rewrites import bodies, opsets
from opwright.rewrites.rule import ANY_OP, Order, Replacement, Site, Stage, rule


@rule(Stage.LOWER, ANY_OP, order=Order.LATE)
def expand_function(g: Site, node: ir.Node) -> Replacement:
    """Replace a standard op with the function body in its ONNX schema."""
    if (body := bodies.schema_body(node, g.facts)) is None:
        return None
    results = bodies.inline_body(g, node, body)
    own_opset = body.opset_imports.get("", g.opset)
    try:
        opsets.adapt_nodes(g, own_opset)
    except Decline:
        g.require_opset(own_opset)
        raise
    return results

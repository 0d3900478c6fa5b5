"""Ops that ONNX defines in terms of others."""

import onnx_ir as ir

from opwright.graph import function_bodies
from opwright.graph.builder import Decline
from opwright.graph.matching import operands
from opwright.rewrites import opsets
from opwright.rewrites.engine.rule import ANY_OP, Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.types import in_float32

# Their bodies hold a sum or a product that may not fit 16 bits, although the result does.
_WITH_LARGE_STEPS = (
    "Gemm",
    "NegativeLogLikelihoodLoss",
    "ReduceLogSum",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
)
_LARGEST_FLOAT16 = 65504


@rule(Stage.LOWER, ANY_OP, order=Order.LATE)
def expand_function(g: Site, node: ir.Node) -> Replacement:
    """Replace a standard op with the function body in its ONNX schema."""
    if (body := function_bodies.schema_body(node, g.facts)) is None:
        return None
    if _needs_float32(g, node) and (wide := in_float32(g, node)) is not None:
        return wide
    results = function_bodies.inline_body(g, node, body)
    own_opset = body.opset_imports.get("", g.opset)
    try:
        opsets.adapt_nodes(g, own_opset)
    except Decline:
        g.require_opset(own_opset)
        raise
    return results


def _needs_float32(g: Site, node: ir.Node) -> bool:
    if node.op_type not in ("LogSoftmax", "Softmax"):
        return node.op_type in _WITH_LARGE_STEPS
    # Each term of the sum is at most 1.
    terms = g.dim(operands(node, 1)[0], node.attributes.get_int("axis", -1))
    return not isinstance(terms, int) or terms > _LARGEST_FLOAT16

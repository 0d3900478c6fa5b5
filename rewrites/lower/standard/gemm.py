"""Gemm, for a target that takes only some forms of it."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import optional_inputs, widened


@rule(Stage.LOWER, "Gemm", order=Order.LAST)
def gemm_as_matmul(g: Site, node: ir.Node) -> Replacement:
    """Write a Gemm of floats with MatMul, Mul and Add."""
    (a, b), (bias,) = operands(node, 2), optional_inputs(node, 2, 3)
    if not dtypes.is_float(dtype := g.dtype(a)):
        return None
    alpha, beta = (node.attributes.get_float(name, 1.0) for name in ("alpha", "beta"))
    left, right = (
        g.Transpose(each, perm=[1, 0]) if node.attributes.get_int(flag) else each
        for each, flag in ((widened(g, a), "transA"), (widened(g, b), "transB"))
    )
    total = g.MatMul(left, right)
    total = total if alpha == 1 else g.Mul(total, alpha)
    if bias is not None and beta:
        total = g.Add(total, widened(g, bias) if beta == 1 else g.Mul(widened(g, bias), beta))
    result = g.cast(total, dtype)
    return None if any(g.target.objection(each, g.facts) for each in g.nodes) else result

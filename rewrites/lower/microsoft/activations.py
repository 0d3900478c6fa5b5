"""The Gelu family, and matrix products with something fused in."""

import onnx_ir as ir

from opwright.graph import gelu
from opwright.graph.builder import Value
from opwright.graph.matching import operands
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering
from opwright.rewrites.lower.reading import (
    add_if_present,
    optional_inputs,
    widened,
)


@lowering("Gelu", "BiasGelu", "FastGelu")
def microsoft_gelu(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write Gelu, BiasGelu and FastGelu in standard ONNX."""
    x = add_if_present(g, operands(node, 1)[0], *optional_inputs(node, 1, 2))
    return gelu.write(g, x, "tanh" if node.op_type == "FastGelu" else "none")


@lowering("GemmFastGelu")
def microsoft_gemm_fast_gelu(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write GemmFastGelu in standard ONNX."""
    product = g.MatMul(*operands(node, 2))
    return gelu.write(g, add_if_present(g, product, *optional_inputs(node, 2, 3)), "tanh")


@lowering("BiasSplitGelu")
def microsoft_bias_split_gelu(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write BiasSplitGelu in standard ONNX."""
    x = g.Add(*operands(node, 2))
    width = g.size(x, 2)
    half = g.Div(width, 2)
    return g.Mul(g.Slice(x, [0], half, [2]), gelu.write(g, g.Slice(x, half, width, [2]), "none"))


@lowering("QuickGelu")
def microsoft_quick_gelu(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QuickGelu with Sigmoid."""
    (narrow,) = operands(node, 1)
    x, alpha = widened(g, narrow), given["alpha"]
    return g.cast(g.Mul(x, g.Sigmoid(x if alpha == 1 else g.Mul(x, alpha))), g.dtype(narrow))


def factors_of(g: Site, node: ir.Node, given: Attributes) -> list[Value]:
    """The operands of a FusedMatMul, transposed as it asks."""

    def arranged(x: Value, side: str) -> Value:
        if not (given[f"trans{side}"] or given.get(f"transBatch{side}")) or g.rank(x) == 1:
            return x
        order = list(range(g.rank(x)))
        if given.get(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        if given[f"trans{side}"]:
            order[-2:] = order[-1], order[-2]
        return g.Transpose(x, perm=order)

    return list(map(arranged, operands(node, 2), "AB"))


@lowering("FusedMatMul", "TransposeMatMul")
def microsoft_fused_matmul(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write FusedMatMul with Transpose, MatMul and Mul."""
    left, right = factors_of(g, node, given)
    if given["alpha"] == 1:
        return g.MatMul(left, right)
    # Unscaled, the product may not fit 16 bits.
    product = g.MatMul(widened(g, left), widened(g, right))
    return g.cast(g.Mul(product, given["alpha"]), g.dtype(left))

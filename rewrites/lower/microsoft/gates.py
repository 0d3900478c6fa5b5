"""The gated elementwise ops of recent language models."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering
from opwright.rewrites.lower.reading import optional_inputs, widened


@lowering("GatedAdd")
def microsoft_gated_add(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write GatedAdd as Mul and Add."""
    x, y, gate = operands(node, 3)
    return g.Add(x, g.Mul(y, gate))


@lowering("ScaledSiLU")
def microsoft_scaled_silu(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write ScaledSiLU with Sigmoid."""
    (x,), (scale,) = operands(node, 1), optional_inputs(node, 1, 2)
    wide = widened(g, x)
    factor = given["alpha"] if scale is None else g.cast(g.scalar(scale), g.dtype(wide))
    scaled = g.cast(g.Mul(wide, factor), g.dtype(x))
    return g.Mul(scaled, g.Sigmoid(scaled))


@lowering("GatedRMSNorm")
def microsoft_gated_rms_norm(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write GatedRMSNorm as a norm of each head, times its gate."""
    x, scale, gate = (widened(g, each) for each in operands(node, 3))
    heads = g.Reshape(x, g.Concat([-1], g.size(scale, 0), axis=0))
    epsilon = ir.AttrFloat32("epsilon", given["epsilon"])
    normal = g.emit("", "SimplifiedLayerNormalization", [heads, scale], [epsilon], 1)[0]
    opening = g.Sigmoid(gate) if given["activation"] == "sigmoid" else g.Mul(gate, g.Sigmoid(gate))
    return g.cast(g.Mul(g.Reshape(normal, g.Shape(x)), opening), g.dtype(node.outputs[0]))

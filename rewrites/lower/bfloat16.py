"""PyTorch exports bfloat16 at any opset, but ONNX has that type only from opset 13 on."""

import onnx_ir as ir

from opwright.rewrites.engine.rule import ANY_OP, Order, Replacement, Site, Stage, rule


@rule(Stage.LOWER, ANY_OP, order=Order.FIRST)
def admit_bfloat16(g: Site, node: ir.Node) -> Replacement:
    """Raise the opset of a model that uses bfloat16 to 13."""
    values = (*node.inputs, *node.outputs)
    if any(value is not None and value.dtype == ir.DataType.BFLOAT16 for value in values):
        g.require_opset(13)
    return None

"""Keeping a fused op's result in float32 for as long as a float16 model's next nodes allow."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.graph.patterns import CASTS
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.fuse.attention.products import ATTENTION_OP
from opwright.rewrites.fuse.float16 import (
    MOVING,
    as_float32,
    before_narrowing,
    is_unrounded,
    narrowed,
    undoes_narrowing,
)


@rule(Stage.FUSE_LATE, "Shape", *MOVING, order=Order.LATE)
def move_in_float32(g: Site, node: ir.Node) -> Replacement:
    """Move or measure a fused op's float32 result, instead of its rounding to float16."""
    if (source := before_narrowing(operands(node, 1)[0])) is None:
        return None
    inputs, attributes = [source, *node.inputs[1:]], list(node.attributes.values())
    (result,) = g.emit("", node.op_type, inputs, attributes, 1)
    return [result if node.op_type == "Shape" else narrowed(g, result, dtypes.FLOAT16)]


@rule(Stage.FUSE_LATE, ATTENTION_OP)
def attend_in_float32(g: Site, node: ir.Node) -> Replacement:
    """Run float16 attention in float32 between fused products, so that no Casts stand between."""
    tensors = operands(node, 3)
    if not any(map(before_narrowing, tensors)) or not all(is_unrounded(g, x) for x in tensors):
        return None
    inputs = [*(as_float32(g, each) for each in tensors), *node.inputs[3:]]
    (result,) = g.emit(node.domain, node.op_type, inputs, list(node.attributes.values()), 1)
    return [narrowed(g, result, dtypes.FLOAT16)]


# Last, because a float16 norm is recognised by such a Cast.
@rule(Stage.WIDEN, *CASTS)
def keep_float32(g: Site, node: ir.Node) -> Replacement:
    """Give a model's Cast to float32 a fused op's result as it was before rounding to float16."""
    return before_narrowing(operands(node, 1)[0]) if undoes_narrowing(node) else None

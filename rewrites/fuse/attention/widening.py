"""Fused float16 attention whose operands onnxruntime never rounded to float16."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import op_name
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.attention.logits import SOFTMAX_OP
from opwright.rewrites.fuse.attention.products import ATTENTION_OP
from opwright.rewrites.fuse.float16 import as_float32, is_unrounded


@rule(Stage.WIDEN, SOFTMAX_OP, ATTENTION_OP)
def widen_fused_attention(g: Site, node: ir.Node) -> Replacement:
    """Run a fused float16 softmax or attention in float32 if its operands come in float32."""
    names = ("heads", "kv_heads", "kv_heads") if op_name(node) == ATTENTION_OP else ("heads",)
    tensors = operands(node, len(names))
    # If the op splits the heads, the original did so with a Reshape and a Transpose, which round.
    is_split = [
        node.attributes.get_int(name, 1) != 1 and len(g.shape(tensor) or ()) == 3
        for name, tensor in zip(names, tensors, strict=True)
    ]
    if not any(
        is_unrounded(g, x) and not split for x, split in zip(tensors, is_split, strict=True)
    ):
        return None
    inputs = [*(as_float32(g, each) for each in tensors), *node.inputs[len(tensors) :]]
    (result,) = g.emit(node.domain, node.op_type, inputs, list(node.attributes.values()), 1)
    return g.cast(result, dtypes.FLOAT16)

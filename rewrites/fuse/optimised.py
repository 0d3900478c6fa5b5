"""Nodes that onnxruntime's optimiser fused, opened again where our kernels take the parts.

Their lowerings say what they mean, and the other rules then fuse what those write.
"""

import onnx_ir as ir

from opwright.graph import removal
from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import is_private
from opwright.models import dtypes
from opwright.models.graphs import element_type
from opwright.rewrites.engine.rule import Replacement, Rule, Site, Stage, rule
from opwright.rewrites.fuse.float16 import as_float32, narrowed
from opwright.rewrites.fuse.linear.products import WITHOUT_RESIDUAL, fuse_linear
from opwright.rewrites.fuse.low_bit.neighbours import low_bit_can_add
from opwright.rewrites.lower.microsoft.activations import microsoft_fused_matmul
from opwright.rewrites.lower.microsoft.attention import (
    microsoft_attention,
    microsoft_multi_head_attention,
)
from opwright.rewrites.lower.microsoft.dynamic_quantization import microsoft_quantized_attention
from opwright.rewrites.lower.microsoft.fused_layers import microsoft_fused_gemm
from opwright.rewrites.lower.reading import is_wanted, outputs_for


def _by_op(*lowerings: Rule) -> dict[str, Rule]:
    return {root.partition("::")[2]: each for each in lowerings for root in each.roots}


def _roots(lowerings: dict[str, Rule]) -> list[str]:
    return [f"com.microsoft::{name}" for name in lowerings]


_ATTENTIONS = _by_op(microsoft_attention, microsoft_multi_head_attention)
_PRODUCTS = _by_op(microsoft_fused_matmul, microsoft_fused_gemm)


def linear_can_add(g: Builder, value: Value, has_bias: bool) -> bool:
    """Whether the Linear that makes `value` has room for what follows, and for this bias."""
    m = WITHOUT_RESIDUAL.match(g, value)
    if m is None or not is_private(value):
        return low_bit_can_add(g, value, has_bias)
    return not has_bias or ("bias" not in m and m["activation"] == "none")


@rule(Stage.FUSE, *_roots(_ATTENTIONS))
def open_attention(g: Site, node: ir.Node) -> Replacement:
    """Run onnxruntime's Attention and MultiHeadAttention on the MaskedAttention kernel."""
    past = node.inputs[4:5] if node.op_type == "Attention" else node.inputs[6:8]
    if any(past) or is_wanted(node, 1) or is_wanted(node, 2):
        raise Decline("it has a cache, which onnxruntime's own kernel extends with fewer copies")
    if is_wanted(node, 3):
        raise Decline("the scores are read by something else")
    (x,) = operands(node, 1)
    if g.dtype(x) == dtypes.FLOAT16:  # which onnxruntime computes in float32 too
        inputs = [
            as_float32(g, each) if each and element_type(each) == dtypes.FLOAT16 else each
            for each in node.inputs
        ]
        (wide,) = g.emit(node.domain, node.op_type, inputs, list(node.attributes.values()), 1)
        return outputs_for(node, narrowed(g, wide, dtypes.FLOAT16))
    if g.dtype(x) != dtypes.FLOAT32:
        raise Decline(f"there is no kernel for {g.dtype(x)}")
    return _ATTENTIONS[node.op_type].apply(g, node)


@rule(Stage.FUSE, "com.microsoft::QAttention")
def open_quantized_attention(g: Site, node: ir.Node) -> Replacement:
    """Run onnxruntime's QAttention on the IntegerLinear and MaskedAttention kernels."""
    if any(node.inputs[8:]) or is_wanted(node, 1):
        raise Decline("it has a cache, which onnxruntime's own kernel extends with fewer copies")
    if not made_by(node.inputs[0], "DynamicQuantizeLinear"):
        raise Decline("its input does not come from a DynamicQuantizeLinear")
    return microsoft_quantized_attention.apply(g, node)


@rule(Stage.FUSE, *_roots(_PRODUCTS))
def open_product(g: Site, node: ir.Node) -> Replacement:
    """Let Linear take the product inside a FusedMatMul or a FusedGemm."""
    if not is_constant(operands(node, 2)[1], g.facts):
        return None
    result = _PRODUCTS[node.op_type].apply(g, node)
    (product,) = (each for each in g.nodes if each.op_type in fuse_linear.roots)
    trial = Site(g.facts, "trial", g.target)
    try:
        return None if fuse_linear.apply(trial, product) is None else result
    finally:
        removal.discard(trial.nodes)


@rule(Stage.FUSE_LATE, "com.microsoft::BiasGelu", "com.microsoft::FastGelu")
def open_biased_gelu(g: Site, node: ir.Node) -> Replacement:
    """Let Linear add the bias of a BiasGelu or a FastGelu, and then apply its Gelu."""
    if not any(node.inputs[1:]) or not linear_can_add(g, operands(node, 1)[0], has_bias=True):
        return None
    name = node.op_type.removeprefix("Bias")
    return g.emit(node.domain, name, [g.Add(*operands(node, 2))], [], 1)

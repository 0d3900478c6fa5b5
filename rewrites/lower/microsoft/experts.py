"""MoE and QMoE. Every expert is computed for every token, and the chosen ones are mixed."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import DOMAIN, Attributes, lowering
from opwright.rewrites.lower.quantization import lazy_constant, storage_for, unpacker
from opwright.rewrites.lower.reading import add_if_present, optional_inputs, widened

Layer = tuple[Value, Value | None]
"""Weights of [experts, outputs, inputs], and a bias of [experts, outputs]."""


@lowering("MoE")
def microsoft_moe(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write MoE with batched matrix products."""
    x, logits, up = operands(node, 3)
    up_bias, down, down_bias = optional_inputs(node, 3, 6)
    if down is None:
        raise Decline("it lacks its second weights")
    experts, hidden = _size(g, up, 0), g.size(x, -1)
    # Older files declare the last two axes the other way round, over the same bytes.
    up = g.Reshape(up, g.Concat([experts, -1], hidden, axis=0))
    down = g.Reshape(down, g.Concat([experts], hidden, [-1], axis=0))
    shares = _shares(g, logits, None, experts, given["k"], given["normalize_routing_weights"])
    return _mixture(g, x, shares, (up, up_bias), (down, down_bias), given)


@lowering("QMoE")
def microsoft_quantized_moe(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QMoE as MoE is written, with DequantizeLinear of weights that stay small."""
    x, logits, up, up_scales = operands(node, 4)
    up_bias, down, down_scales, down_bias, *third, up_zeros, down_zeros, third_zeros, mixing = (
        optional_inputs(node, 4, 15)
    )
    if down is None or down_scales is None or any((*third, third_zeros)):
        raise Decline("it does not have exactly two layers of weights with scales")
    bits, experts = given["expert_weight_bits"], _size(g, up, 0)
    first = _dequantized(g, up, up_scales, up_zeros, bits)
    second = _dequantized(g, down, down_scales, down_zeros, bits)
    if g.rank(up_scales) == 3 and (bits == 8 or given["accuracy_level"] == 4):
        raise Decline("onnxruntime rounds its activations to 8 bits, which no standard form does")
    normalizes = given["normalize_routing_weights"] or mixing is None
    shares = _shares(g, logits, mixing, experts, given["k"], normalizes)
    return _mixture(g, x, shares, (first, up_bias), (second, down_bias), given)


def _size(g: Site, value: Value, axis: int) -> int:
    if not isinstance(size := g.dim(value, axis), int):
        raise Decline(f"the size of {value.name!r} is unknown")
    return size


def _dequantized(g: Site, packed: Value, scales: Value, zeros: Value | None, bits: int) -> Value:
    """One scale for each output, or for each block of its inputs."""
    experts, outputs = _size(g, scales, 0), _size(g, scales, 1)
    rows, blocks = experts * outputs, _size(g, scales, 2) if g.rank(scales) == 3 else 1
    depth = _size(g, packed, 1) * _size(g, packed, 2) * 8 // bits // outputs
    if depth % blocks:
        raise Decline("its blocks do not divide its weights")
    if zeros is None:
        points = np.full(rows * blocks, 1 << (bits - 1), np.uint8)
    elif g.rank(scales) == 3:
        points = unpacker(zeros, bits, rows, blocks)()
    else:
        points = unpacker(zeros, bits, experts, outputs)()
    # With a row for each block, one scale for each row does, and more targets take that.
    g.require_opset(13 if bits == 8 else 21)
    dtype, shape = storage_for(bits), (rows * blocks, depth // blocks)
    weights = g.DequantizeLinear(
        lazy_constant(g, dtype, shape, unpacker(packed, bits, rows, depth)),
        widened(g, g.Reshape(scales, [-1])),
        lazy_constant(g, dtype, shape[:1], lambda: points),
        axis=0,
    )
    return g.Reshape(weights, [experts, outputs, depth])


def _shares(
    g: Site, logits: Value, mixing: Value | None, experts: int, count: int, normalizes: bool
) -> Value:
    """Each expert's share of each token, as [experts, tokens, 1]. It is 0 unless it is chosen."""
    logits = widened(g, logits)
    # An expert's place is the number that beat it. Of equal ones, the kernel takes the later.
    own, others = g.Unsqueeze(logits, [2]), g.Unsqueeze(logits, [1])
    is_later = np.triu(np.ones((experts, experts), bool), 1)
    beats = g.Or(g.Greater(others, own), g.And(g.Equal(others, own), is_later))
    places = g.ReduceSum(g.cast(beats, g.dtype(logits)), [2], keepdims=0)
    weights = g.Softmax(logits, axis=1) if mixing is None else widened(g, mixing)
    shares = g.Where(g.Less(places, count), weights, 0)
    if normalizes:
        total = g.ReduceSum(shares, [1], keepdims=1)
        shares = g.Where(g.Equal(total, 0), 0, g.Div(shares, total))
    return g.Unsqueeze(g.Transpose(shares, perm=[1, 0]), [2])


def _mixture(g: Site, x: Value, shares: Value, up: Layer, down: Layer, given: Attributes) -> Value:
    def through(layer: Layer, tokens: Value) -> Value:
        weights, bias = layer
        product = g.MatMul(tokens, g.Transpose(widened(g, weights), perm=[0, 2, 1]))
        return add_if_present(g, product, bias and g.Unsqueeze(bias, [1]))

    tokens = g.Flatten(widened(g, x), axis=g.rank(x) - 1)
    results = through(down, _activated(g, through(up, tokens), given))
    # The kernel skips an expert without a positive share, so its overflow must not show.
    chosen = g.Where(g.Greater(shares, 0), g.Mul(results, shares), 0)
    g.warn("the standard form computes every expert for every token, which is slower")
    return g.cast(g.Reshape(g.ReduceSum(chosen, [0], keepdims=0), g.Shape(x)), g.dtype(x))


def _activated(g: Site, x: Value, given: Attributes) -> Value:
    kind = given["activation_type"]
    if kind == "relu":
        return g.Relu(x)
    if kind == "gelu":
        return g.emit(DOMAIN, "FastGelu", [x], [], 1)[0]
    if kind == "silu":
        return g.Mul(x, g.Sigmoid(x))
    if kind == "identity":
        return x
    if given["swiglu_fusion"] != 1:
        raise Decline("only interleaved SwiGLU is supported, as on onnxruntime's CPU")
    gate, linear = (g.Slice(x, [start], g.size(x, 2), [2], [2]) for start in (0, 1))
    if (limit := given["swiglu_limit"]) is not None:
        gate, linear = g.Min(gate, limit), g.Clip(linear, -limit, limit)
    swish = g.Mul(gate, g.Sigmoid(g.Mul(gate, given["activation_alpha"])))
    return g.Mul(swish, g.Add(linear, given["activation_beta"]))

"""The faults of some releases. `make table` runs each example, and names those that fail."""

from collections.abc import Callable

import onnx_ir as ir

from opwright.graph.facts import constant_of, shape_of
from opwright.graph.matching import made_by
from opwright.graph.removal import is_read
from opwright.models.graphs import op_name
from opwright.rewrites.targets.objections import Objection
from opwright.rewrites.targets.quirks import (
    Fault,
    Quirk,
    attribute_of,
    counts_padding_in_ceil_mode,
    input_at,
    is_empty,
    may_start_a_window_past_the_end,
    rank_of,
    size_at,
)


def may_multiply_no_rows_by_a_vector(node: ir.Node) -> bool:
    left, right = input_at(node, 0), input_at(node, 1)
    return rank_of(right) == 1 and (rank_of(left) or 0) > 1 and not size_at(left, -2)


def may_reverse_nothing(node: ir.Node) -> bool:
    lengths = input_at(node, 1)
    floor = made_by(lengths, "Max")
    known = constant_of(input_at(floor, 1) if floor else lengths)
    return known is None or not (known > 0).all()


def _is_fused_in_float64(node: ir.Node) -> bool:
    if node.outputs[0].dtype != ir.DataType.DOUBLE:
        return False
    makers = (each.producer() for each in node.inputs if each)
    around = (*filter(None, makers), *node.outputs[0].consumers())
    return any(op_name(each) in ("Div", "Mul", "Transpose") for each in around)


def _is_filled(value: ir.Value) -> bool:
    shape = shape_of(value)
    return shape is not None and all(isinstance(size, int) and size for size in shape)


def _has_bits(count: int) -> Callable[[ir.Node], bool]:
    return lambda node: (
        count in (attribute_of(node, "bits"), attribute_of(node, "expert_weight_bits"))
    )


def _becomes_qlinear_matmul_21(node: ir.Node) -> bool:
    product = made_by(input_at(node, 0), "MatMul")
    opset = node.graph.opset_imports.get("", 0) if node.graph else 0
    is_quantized = product and all(made_by(each, "DequantizeLinear") for each in product.inputs)
    return bool(is_quantized) and opset >= 21


def _has(name: str) -> Callable[[ir.Node], bool]:
    return lambda node: bool(attribute_of(node, name))


def _fault(
    name: str, ops: str, applies: Callable[[ir.Node], bool], reason: str, opset: int, example: str
) -> Quirk:
    imports = f'opset_import: ["": {opset}, "com.microsoft": 1]'
    header = f"<ir_version: {9 if opset <= 20 else 10}, {imports}> g "
    objection = Objection(f"this release of onnxruntime {reason}")
    return Quirk(tuple(ops.split()), applies, objection, fault=Fault(name, header + example))


_TOKENS = "(float[2,3,8] x, float[2,5,8] k, float[2,1,3,5] b) => (float[2,3,8] y)"
_HEADS = "(float[1,1,2,4] q) => (float[1,1,2,4] y)"
FLOAT64_FUSION = _fault(
    "float64-matmul-fusion",
    "MatMul",
    _is_fused_in_float64,
    "fuses a float64 MatMul with its neighbour into an op that takes only float32",
    13,
    "(double[2,3] x) => (double[2,2] y) <double s = {2}>"
    "{t = Transpose(x) p = MatMul(x, t) y = Mul(p, s)}",
)
OLD_FAULTS = (
    _fault(
        "window-past-the-end",
        "AveragePool MaxPool",
        may_start_a_window_past_the_end,
        "keeps a window that starts past the end of its input",
        17,
        """(float[1,1,6] x) => (float[1,1,N] y)
        {y = MaxPool<ceil_mode = 1, kernel_shape = [2], strides = [3]>(x)}""",
    ),
    _fault(
        "last-window-count",
        "AveragePool",
        counts_padding_in_ceil_mode,
        "divides a window that reaches past the padding by its full size",
        17,
        """(float[1,1,6] x) => (float[1,1,3] y) {y = AveragePool
        <ceil_mode = 1, count_include_pad = 1, kernel_shape = [3], strides = [2]>(x)}""",
    ),
    _fault(
        "matmul-no-rows",
        "MatMul",
        may_multiply_no_rows_by_a_vector,
        "fails on a matrix of no rows times a vector",
        13,
        "(float[0,2] x, float[2] v) => (float[0] y) {y = MatMul(x, v)}",
    ),
    _fault(
        "reverse-nothing",
        "ReverseSequence",
        may_reverse_nothing,
        "leaves a sequence of length 0 unwritten",
        13,
        "(float[4,2] x) => (float[4,2] y) <int64[2] n = {0, 2}> {y = ReverseSequence(x, n)}",
    ),
    _fault(
        "extreme-of-nothing",
        "ReduceMax",
        lambda node: is_empty(input_at(node, 0)) and _is_filled(node.outputs[0]),
        "fails on the extreme of an empty tensor",
        13,
        "(float[2,0] x) => (float[2,1] y) {y = ReduceMax<axes = [1]>(x)}",
    ),
    _fault(
        "inverse-real-dft",
        "DFT",
        lambda node: _has("inverse")(node) and _has("onesided")(node),
        "has no one-sided inverse",
        17,
        "(float[1,3,2] x) => (float[1,4,1] y) {y = DFT<inverse = 1, onesided = 1>(x)}",
    ),
    _fault(
        "qlinear-matmul-21",
        "QuantizeLinear",
        _becomes_qlinear_matmul_21,
        "fuses a quantized MatMul into an op that it lacks at opset 21",
        21,
        "(uint8[2,2] x) => (uint8[2,2] y) <float s = {1}, uint8 z = {0}>"
        "{a = DequantizeLinear(x, s, z) b = DequantizeLinear(x, s, z) p = MatMul(a, b)"
        " y = QuantizeLinear(p, s, z)}",
    ),
    _fault(
        "attention-masked-rows",
        "Attention",
        lambda node: input_at(node, 3) is not None or input_at(node, 6) is not None,
        "mishandles wholly masked rows and padded keys",
        23,
        _HEADS + "<bool[2,2] m = {0, 0, 1, 1}> {y = Attention(q, q, q, m)}",
    ),
    _fault(
        "attention-softcap",
        "Attention",
        _has("softcap"),
        "caps the scores after it masks them",
        23,
        _HEADS + "<float[2,2] m = {0, -99, 0, -99}> {y = Attention<softcap = 0.5>(q, q, q, m)}",
    ),
    _fault(
        "attention-window",
        "Attention",
        lambda node: any(name.endswith("_window_size") for name in node.attributes),
        "does not know the window of Attention",
        25,
        _HEADS + "{y = Attention<left_window_size = 0>(q, q, q)}",
    ),
    _fault(
        "partial-rotation",
        "RotaryEmbedding",
        lambda node: _has("rotary_embedding_dim")(node) and not _has("num_heads")(node),
        "needs num_heads to rotate part of a head",
        23,
        "(float[1,1,2,4] q, float[1,2,1] c) => (float[1,1,2,4] y)"
        "{y = RotaryEmbedding<rotary_embedding_dim = 2>(q, c, c)}",
    ),
    FLOAT64_FUSION,
    _fault(
        "shared-attention-bias",
        "com.microsoft::Attention com.microsoft::MultiHeadAttention",
        lambda node: input_at(node, 5) is not None,
        "does not broadcast the bias of attention",
        13,
        _TOKENS + '{y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, k, k, "", "", b)}',
    ),
    _fault(
        "causal-cross-attention",
        "com.microsoft::MultiHeadAttention",
        _has("unidirectional"),
        "misplaces the causal mask",
        13,
        _TOKENS
        + "{y = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, k, k)}",
    ),
    _fault(
        "local-window",
        "com.microsoft::GroupQueryAttention",
        lambda node: (attribute_of(node, "local_window_size") or 0) > 0,
        "takes a local window to be one key longer",
        13,
        "(float[1,4,8] x) => (float[1,4,8] y, float[1,1,4,8] k, float[1,1,4,8] v)"
        "<int32[1] n = {3}, int32 t = {4}> {y, k, v = com.microsoft.GroupQueryAttention"
        '<num_heads = 1, kv_num_heads = 1, local_window_size = 1>(x, x, x, "", "", n, t)}',
    ),
    *(
        _fault(
            f"{bits}-bit-products",
            "com.microsoft::MatMulNBits",
            _has_bits(bits),
            f"has no products with {bits}-bit weights",
            13,
            "(float[1,32] x) => (float[1,2] y)"
            f"<float[2] s = {{1, 2}}, uint8[2,1,{4 * bits}] w = {set(range(8 * bits))}>"
            f"{{y = com.microsoft.MatMulNBits<K = 32, N = 2, bits = {bits}, block_size = 32>"
            "(x, w, s)}",
        )
        for bits in (2, 8)
    ),
    _fault(
        "2-bit-tables",
        "com.microsoft::GatherBlockQuantized com.microsoft::QMoE",
        _has_bits(2),
        "has no 2-bit tables",
        13,
        "(uint8[2,8] w, int64[1] i, float[2,1] s) => (float[1,32] y)"
        "{y = com.microsoft.GatherBlockQuantized<bits = 2, block_size = 32>(w, i, s)}",
    ),
    _fault(
        "skip-norm-statistics",
        "com.microsoft::SkipLayerNormalization com.microsoft::SkipSimplifiedLayerNormalization",
        lambda node: any(map(is_read, node.outputs[1:3])),
        "does not give the mean and the deviation",
        13,
        "(float[1,2,4] x, float[4] w) => (float[1,2,4] y, float[1,2,1] m)"
        "{y, m = com.microsoft.SkipLayerNormalization(x, x, w)}",
    ),
    _fault(
        "fused-hard-swish",
        "com.microsoft::FusedConv",
        lambda node: attribute_of(node, "activation") == "HardSwish",
        "has no HardSwish in FusedConv",
        13,
        "(float[1,1,2,2] x) => (float[1,1,1,1] y)"
        '{y = com.microsoft.FusedConv<activation = "HardSwish">(x, x)}',
    ),
)

"""onnxruntime's own ops on OpenVINO. Its QLinear ops round or saturate wrongly, so none is here."""

import onnx_ir as ir

from opwright.graph.facts import shape_of
from opwright.rewrites.targets import contrib_forms
from opwright.rewrites.targets.contrib_forms import ANY, GIVEN, Form
from opwright.rewrites.targets.quirks import attribute_of, input_at, rank_of, size_at

_OFF = (None, 0)
_TRANSPOSES = {"alpha": ANY, "transA": ANY, "transB": ANY}
_GEMM = _TRANSPOSES | {"beta": ANY}
_SUM_TOO = "x - - x?"


def _have_fixed_widths(node: ir.Node, *positions: int) -> bool:
    values = filter(None, (input_at(node, position) for position in positions))
    return all(size_at(each, -1) is not None for each in values)


def _has_a_mask_of_lengths_or_keys(node: ir.Node, position: int) -> bool:
    """Beside a causal mask, a row with no key left gets other values than onnxruntime's."""
    if (mask := input_at(node, position)) is None:
        return True
    if rank_of(mask) == 1:
        x = node.inputs[0]
        return x is not None and shape_of(mask) == (shape_of(x) or ())[:1]
    return rank_of(mask) == 2 and size_at(mask, 1) != 1 and not attribute_of(node, "unidirectional")


def _is_plain_attention(node: ir.Node) -> bool:
    return _have_fixed_widths(node, 0) and _has_a_mask_of_lengths_or_keys(node, 3)


def _has_plain_heads(node: ir.Node) -> bool:
    is_unpacked = all(rank_of(each) == 3 for each in node.inputs[:3])
    is_known = is_unpacked and _have_fixed_widths(node, 0, 1, 2, 6, 7)
    return is_known and _has_a_mask_of_lengths_or_keys(node, 4)


def _has_a_growing_cache(node: ir.Node) -> bool:
    """OpenVINO takes a cache of fixed length for a buffer with room, and writes past its end."""
    is_growing = size_at(input_at(node, 3), 2) is None and size_at(input_at(node, 1), 1) != 0
    return is_growing and _have_fixed_widths(node, 0, 1, 2, 7, 8)


def _rotates_whole_heads(node: ir.Node) -> bool:
    x, pairs = node.inputs[0], size_at(node.inputs[2], -1)
    if pairs is None or rank_of(node.inputs[1]) != 2 or (width := size_at(x, -1)) is None:
        return False
    return (rank_of(x), width) == (4, 2 * pairs) or rank_of(x) == 3


def _has_one_byte_grid(node: ir.Node) -> bool:
    zero = node.inputs[2]
    is_byte = zero is not None and zero.dtype in (ir.DataType.INT8, ir.DataType.UINT8)
    return is_byte and rank_of(node.inputs[1]) == 0


FORMS = contrib_forms.by_op(
    {
        **contrib_forms.ACTIVATIONS,
        "Attention": Form(
            "x x x x? - x?",
            {"num_heads": ANY, "unidirectional": (None, 0, 1), "mask_filter_value": (None, -1e4)},
            holds=_is_plain_attention,
        ),
        "DequantizeLinear": Form("x c c", holds=_has_one_byte_grid),
        "EmbedLayerNormalization": Form(
            "x x? c c c? c c x?", {"epsilon": GIVEN, "mask_index_type": (None, 1)}, "x x"
        ),
        "FusedConv": Form(
            "x c c? x?",
            contrib_forms.WINDOW
            | {
                "activation": (None, "Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
                "activation_params": ANY,
            },
        ),
        "FusedGemm": [
            Form("x x x?", _GEMM | {"activation": ["Relu"]}),
            Form("x x x?", _GEMM | {"activation": ["LeakyRelu"], "activation_alpha": GIVEN}),
        ],
        "FusedMatMul": Form("x x", _TRANSPOSES | {"transBatchA": _OFF, "transBatchB": _OFF}),
        "GatherBlockQuantized": Form(
            "c x c c?",
            contrib_forms.GATHER_BLOCK_QUANTIZED,
            holds=contrib_forms.has_whole_bytes_of_zero_points,
        ),
        "GroupQueryAttention": Form(
            "x x? x? x? x? x x x? x?",
            dict.fromkeys(("kv_num_heads", "local_window_size", "num_heads", "scale"), ANY)
            | dict.fromkeys(("do_rotary", "rotary_interleaved"), (None, 0, 1))
            | {"causal": (None, 1), "smooth_softmax": (None, -1, 0), "softcap": ANY},
            "x x x",
            _has_a_growing_cache,
        ),
        "MatMulIntegerToFloat": Form(
            "x c x c x? c? c?", holds=lambda node: rank_of(node.inputs[1]) == 2
        ),
        "MatMulNBits": Form("x c c c? - c?", contrib_forms.MATMUL_NBITS),
        "MultiHeadAttention": [
            Form(
                "x x x x? x? x?",
                {"num_heads": ANY, "scale": ANY, "mask_filter_value": ANY, "unidirectional": _OFF},
                holds=_has_plain_heads,
            ),
            Form(
                "x x x x? - x? x x",
                {"num_heads": ANY, "scale": ANY, "unidirectional": (None, 0, 1)},
                "x x x",
                _has_plain_heads,
            ),
        ],
        "QuantizeLinear": Form("x c c", holds=_has_one_byte_grid),
        "RotaryEmbedding": Form(
            "x x x x",
            {"interleaved": (0, 1), "num_heads": _OFF, "rotary_embedding_dim": _OFF},
            holds=_rotates_whole_heads,
        ),
        "SimplifiedLayerNormalization": Form(
            "x x", {"axis": (None, -1), "epsilon": GIVEN, "stash_type": (None, 1)}
        ),
        "SkipLayerNormalization": [
            Form(inputs, {"epsilon": ANY}, _SUM_TOO) for inputs in ("x x x", "x x x x x?")
        ],
        "SkipSimplifiedLayerNormalization": Form("x x x x?", {"epsilon": ANY}, _SUM_TOO),
    }
)

"""onnxruntime's own ops on WebGPU."""

import onnx_ir as ir

from opwright.graph.facts import shape_of
from opwright.rewrites.targets import contrib_forms
from opwright.rewrites.targets.contrib_forms import ANY, Form
from opwright.rewrites.targets.quirks import attribute_of, input_at, rank_of, size_at

_HEADS = {"num_heads": ANY, "scale": ANY, "mask_filter_value": ANY, "unidirectional": (None, 0, 1)}
_SUM_TOO = "x - - x?"


def _is_causal_only_within_a_sequence(node: ir.Node) -> bool:
    queries, keys = ((shape_of(each) if each else None) or () for each in node.inputs[:2])
    is_own = len(keys) == 3 and queries[1:2] == keys[1:2]
    return is_own or not attribute_of(node, "unidirectional")


def _uses_its_whole_table(node: ir.Node) -> bool:
    pairs = size_at(node.inputs[2], -1) or 0
    return attribute_of(node, "rotary_embedding_dim") in (None, 0, 2 * pairs)


def _has_packed_zero_points(node: ir.Node) -> bool:
    return (points := input_at(node, 3)) is None or points.dtype == ir.DataType.UINT8


FORMS = contrib_forms.by_op(
    {
        **contrib_forms.ACTIVATIONS,
        "Attention": Form("x x x - - x?", _HEADS | {"qkv_hidden_sizes": ANY}),
        "FusedConv": Form(
            "x x x?", contrib_forms.WINDOW | {"activation": ANY, "activation_params": ANY}
        ),
        "GatedAdd": Form("x x x"),
        "GatedRMSNorm": Form("x x x", {"epsilon": ANY}),
        "GatherBlockQuantized": Form(
            "x x x x?",
            contrib_forms.GATHER_BLOCK_QUANTIZED,
            holds=contrib_forms.has_whole_bytes_of_zero_points,
        ),
        "GroupQueryAttention": Form(
            "x x? x? x? x? x x x? x?",
            dict.fromkeys(("kv_num_heads", "local_window_size", "num_heads", "scale"), ANY)
            | dict.fromkeys(("do_rotary", "rotary_interleaved"), (None, 0, 1))
            | {"causal": (None, 1), "smooth_softmax": (None, -1, 0), "softcap": (None, 0)},
            "x x x",
            lambda node: size_at(input_at(node, 1), 1) != 0,
        ),
        "MatMulNBits": Form(
            "x x x x? - x?", contrib_forms.MATMUL_NBITS, holds=_has_packed_zero_points
        ),
        "MultiHeadAttention": [
            Form("x x x x? - x?", _HEADS, holds=_is_causal_only_within_a_sequence),
            Form("x x x x? - x? x x", _HEADS, "x x x", lambda node: rank_of(node.inputs[1]) == 3),
        ],
        "RotaryEmbedding": Form(
            "x x x x",
            {"interleaved": (None, 0, 1), "num_heads": ANY, "rotary_embedding_dim": ANY},
            holds=_uses_its_whole_table,
        ),
        "ScaledSiLU": Form("x x?", {"alpha": ANY}),
        "SimplifiedLayerNormalization": Form(
            "x x", {"axis": ANY, "epsilon": ANY, "stash_type": (None, 1)}
        ),
        "SkipLayerNormalization": Form("x x x x? x?", {"epsilon": ANY}, _SUM_TOO),
        "SkipSimplifiedLayerNormalization": Form("x x x x?", {"epsilon": ANY}, _SUM_TOO),
    }
)

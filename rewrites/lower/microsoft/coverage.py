"""What each lowering handles of its op. A node that uses anything else is declined.

onnxruntime extends these ops without giving them a new version, so only what is listed is safe.
The tests compare this table with onnxruntime's own schemas.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.models.graphs import attribute_values
from opwright.models.interpreter import NodeReference
from opwright.rewrites.engine.rule import Replacement, Rule, Site, Stage, rule
from opwright.rewrites.lower.reading import settings

DOMAIN = "com.microsoft"
REQUIRED = object()
"""In place of the default of an attribute that has none."""

Attributes: TypeAlias = dict[str, Any]
Lowering: TypeAlias = Callable[[Site, ir.Node, Attributes], Replacement]


@dataclass(frozen=True)
class Coverage:
    inputs: str
    """The names of the op's first inputs, separated by spaces. Later ones are not handled,
    unless the last name ends in "..."."""
    outputs: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Of the attributes for which any value is handled."""
    choices: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values that are handled of each other attribute, with its default first."""

    def checked_attributes(self, node: ir.Node) -> Attributes:
        """With their defaults filled in. Declines if any part of the node is not covered."""
        for kind, names, values in (
            ("input", self.inputs, node.inputs),
            ("output", self.outputs, node.outputs),
        ):
            count = len(values) if names.endswith("...") else len(names.split())
            for position, value in enumerate(values[count:], count):
                if value is not None and value.name:
                    raise Decline(f"its {kind} {position} ({value.name!r}) is not supported")
        first_choices = {name: values[0] for name, values in self.choices.items()}
        given = settings(node, **self.defaults, **first_choices)
        for name, value in given.items():
            if value is REQUIRED:
                raise Decline(f"it lacks its attribute {name}")
            if name in self.choices and value not in self.choices[name]:
                raise Decline(f"its attribute {name} is not supported with the value {value!r}")
        return given


# Some kernels take a flag of 2 as set and others as clear.
_FLAG = (0, 1)
_OFF = (0,)
_ATTENTION = {"num_heads": REQUIRED, "scale": 0, "mask_filter_value": -10000.0}
_EPSILON = {"epsilon": 1e-12}
_SKIP_OUTPUTS = "output mean inv_std_var input_skip_bias_sum"
_TRANSPOSES = {"transA": _FLAG, "transB": _FLAG}
_WINDOW = {"auto_pad": "NOTSET", "kernel_shape": None, "pads": None, "strides": None}
_CONVOLUTION = _WINDOW | {"dilations": None, "group": 1}
_FUSED_CONVOLUTION = _CONVOLUTION | {"activation": None, "activation_params": None}
_POOL = _WINDOW | {"kernel_shape": REQUIRED, "ceil_mode": 0}
_CHANNELS_LAST = {"channels_last": _FLAG}
_GROUPS = {"activation": REQUIRED, "groups": REQUIRED, "epsilon": 1e-5}
_QLINEAR_UNARY = "X X_scale X_zero_point Y_scale Y_zero_point"
_QLINEAR_BINARY = Coverage(
    "A A_scale A_zero_point B B_scale B_zero_point C_scale C_zero_point", "C"
)
_QLINEAR_POOL = "X x_scale x_zero_point y_scale y_zero_point"
_EXPERTS = {"k": 1, "activation_alpha": 1.0, "activation_beta": 0.0, "swiglu_limit": None}
_EXPERT_CHOICES = {
    "activation_type": ("relu", "gelu", "silu", "identity", "swiglu"),
    "normalize_routing_weights": _FLAG,
    "swiglu_fusion": _FLAG,
    "swiglu_limit_after_activation": _OFF,
    "use_sparse_mixer": _OFF,
}

COVERAGE = {
    "Attention": Coverage(
        "input weights bias mask_index past attention_bias",
        "output present",
        _ATTENTION | {"qkv_hidden_sizes": None},
        {
            "unidirectional": _FLAG,
            "do_rotary": _OFF,
            "rotary_embedding_dim": _OFF,
            "past_present_share_buffer": _OFF,
        },
    ),
    "BiasAdd": Coverage("X bias skip", "Y"),
    "BiasGelu": Coverage("A B", "C"),
    "BiasSplitGelu": Coverage("X bias", "Y"),
    "CDist": Coverage("A B", "C", choices={"metric": ("sqeuclidean", "euclidean")}),
    "DequantizeLinear": Coverage("x x_scale x_zero_point", "y", {"axis": None}),
    "DynamicQuantizeMatMul": Coverage("A B b_scale b_zero_point bias", "Y"),
    "EmbedLayerNormalization": Coverage(
        "input_ids segment_ids word_embedding position_embedding segment_embedding gamma beta"
        " mask position_ids",
        "output mask_index embedding_sum",
        _EPSILON,
        {"mask_index_type": (1, 0)},
    ),
    "ExpandDims": Coverage("X axis", "Y"),
    "FastGelu": Coverage("X bias", "Y"),
    "FusedConv": Coverage("X W B Z", "Y", _FUSED_CONVOLUTION),
    "FusedGemm": Coverage(
        "A B C",
        "Y",
        {"alpha": 1.0, "beta": 1.0}
        | dict.fromkeys(("activation", "activation_alpha", "activation_beta", "activation_gamma")),
        _TRANSPOSES,
    ),
    "FusedMatMul": Coverage(
        "A B", "Y", {"alpha": 1}, _TRANSPOSES | {"transBatchA": _FLAG, "transBatchB": _FLAG}
    ),
    "GatedAdd": Coverage("X Y gate", "output"),
    "GatedRMSNorm": Coverage(
        "X scale gate", "Y", {"epsilon": 1e-5}, {"activation": ("silu", "swish", "sigmoid")}
    ),
    "GatherBlockQuantized": Coverage(
        "data indices scales zero_points",
        "output",
        {"block_size": 128},
        {"bits": (4, 2, 8), "gather_axis": (0, -2), "quantize_axis": (1, -1)},
    ),
    "GatherND": Coverage("data indices", "output"),
    "Gelu": Coverage("X", "Y"),
    "GemmFastGelu": Coverage("X W bias", "Y"),
    "GridSample": Coverage(
        "X Grid",
        "Y",
        choices={
            "align_corners": _FLAG,
            "mode": ("bilinear", "nearest", "bicubic"),
            "padding_mode": ("zeros", "border", "reflection"),
        },
    ),
    "GroupNorm": Coverage("X gamma beta", "Y", _GROUPS, {"channels_last": (1, 0)}),
    "GroupQueryAttention": Coverage(
        "query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache"
        " position_ids attention_bias head_sink",
        "output present_key present_value",
        {
            "num_heads": REQUIRED,
            "kv_num_heads": REQUIRED,
            "local_window_size": -1,
            "scale": 0,
            "softcap": 0,
        },
        {
            "causal": (1, 0),
            "do_rotary": _FLAG,
            "rotary_interleaved": _FLAG,
            "smooth_softmax": (-1, 0, 1),
            "qk_output": _OFF,
            "sliding_window_cache": _OFF,
            "k_quant_type": ("NONE",),
            "v_quant_type": ("NONE",),
        },
    ),
    "MatMulBnb4": Coverage(
        "A B absmax",
        "Y",
        dict.fromkeys(("K", "N", "block_size", "quant_type"), REQUIRED),
        {"transB": (1,), "training_mode": _FLAG},
    ),
    "MatMulInteger16": Coverage("A B", "Y"),
    "MatMulIntegerToFloat": Coverage("A B a_scale b_scale a_zero_point b_zero_point bias", "Y"),
    "MatMulNBits": Coverage(
        "A B scales zero_points g_idx bias",
        "Y",
        {"K": REQUIRED, "N": REQUIRED, "block_size": REQUIRED, "accuracy_level": 0},
        {"bits": (4, 2, 8), "weight_prepacked": _OFF},
    ),
    "MoE": Coverage(
        "input router_probs fc1_experts_weights fc1_experts_bias fc2_experts_weights"
        " fc2_experts_bias",
        "output",
        _EXPERTS,
        _EXPERT_CHOICES,
    ),
    "MultiHeadAttention": Coverage(
        "query key value bias key_padding_mask attention_bias past_key past_value",
        "output present_key present_value qk",
        _ATTENTION,
        {"unidirectional": _FLAG},
    ),
    "NhwcConv": Coverage("X W B", "Y", _CONVOLUTION),
    "NhwcFusedConv": Coverage("X W B Z", "Y", _FUSED_CONVOLUTION),
    "NhwcMaxPool": Coverage("x", "y", _POOL | {"dilations": None}),
    "Pad": Coverage("data pads value", "output", choices={"mode": ("constant", "reflect", "edge")}),
    "QAttention": Coverage(
        "input weight bias input_scale weight_scale mask_index input_zero_point weight_zero_point"
        " past",
        "output present",
        _ATTENTION,
        {"unidirectional": _FLAG, "do_rotary": _OFF, "past_present_share_buffer": _OFF},
    ),
    "QEmbedLayerNormalization": Coverage(
        "input_ids segment_ids word_embedding_quant position_embedding_quant segment_embedding"
        " gamma_quant beta_quant mask word_embedding_scale position_embedding_scale"
        " segment_embedding_scale gamma_scale beta_scale word_embedding_zero_point"
        " position_embedding_zero_point segment_embedding_zero_point gamma_zero_point"
        " beta_zero_point",
        "layernorm_out mask_index_out",
        _EPSILON,
    ),
    "QGemm": Coverage(
        "A a_scale a_zero_point B b_scale b_zero_point C y_scale y_zero_point",
        "Y",
        {"alpha": 1.0},
        _TRANSPOSES,
    ),
    "QLinearAdd": _QLINEAR_BINARY,
    "QLinearAveragePool": Coverage(
        _QLINEAR_POOL, "Y", _POOL, _CHANNELS_LAST | {"count_include_pad": _FLAG}
    ),
    "QLinearConcat": Coverage("Y_scale Y_zero_point inputs...", "Y", {"axis": REQUIRED}),
    "QLinearConv": Coverage(
        "x x_scale x_zero_point w w_scale w_zero_point y_scale y_zero_point B",
        "y",
        _CONVOLUTION,
        _CHANNELS_LAST,
    ),
    "QLinearGlobalAveragePool": Coverage(_QLINEAR_POOL, "Y", choices=_CHANNELS_LAST),
    "QLinearLeakyRelu": Coverage(_QLINEAR_UNARY, "Y", {"alpha": 0.01}),
    "QLinearMul": _QLINEAR_BINARY,
    "QLinearSigmoid": Coverage(_QLINEAR_UNARY, "Y"),
    "QLinearSoftmax": Coverage(
        "X X_scale x_zero_point y_scale y_zero_point", "Y", {"opset": REQUIRED, "axis": -1}
    ),
    "QLinearWhere": Coverage(
        "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point", "Z"
    ),
    "QMoE": Coverage(
        "input router_probs fc1_experts_weights fc1_scales fc1_experts_bias fc2_experts_weights"
        " fc2_scales fc2_experts_bias fc3_experts_weights fc3_scales fc3_experts_bias"
        " fc1_zero_points fc2_zero_points fc3_zero_points router_weights",
        "output",
        _EXPERTS | {"block_size": None, "accuracy_level": 0},
        _EXPERT_CHOICES
        | {"expert_weight_bits": (4, 2, 8), "quant_type": ("int",), "weights_prepacked": (-1, 0)},
    ),
    "QuantizeLinear": Coverage("x y_scale y_zero_point", "y", {"axis": None}),
    "QuickGelu": Coverage("X", "Y", {"alpha": 1.702}),
    "Range": Coverage("start limit delta", "Y"),
    "RotaryEmbedding": Coverage(
        "input position_ids cos_cache sin_cache",
        "output",
        {"num_heads": 0, "rotary_embedding_dim": 0},
        {"interleaved": _FLAG, "is_packed_batching": _OFF, "scale": (1,)},
    ),
    "ScaledSiLU": Coverage("X scale", "Y", {"alpha": 1.0}),
    "SkipGroupNorm": Coverage("X gamma beta skip bias", "Y S", _GROUPS, {"channels_last": (1, 0)}),
    "SkipLayerNormalization": Coverage("input skip gamma beta bias", _SKIP_OUTPUTS, _EPSILON),
    "SkipSimplifiedLayerNormalization": Coverage("input skip gamma bias", _SKIP_OUTPUTS, _EPSILON),
    "TransposeMatMul": Coverage("A B", "Y", {"alpha": 1}, _TRANSPOSES),
    "Trilu": Coverage("X k", "Y", choices={"upper": (1, 0)}),
}


def lowering(*op_types: str, reference: NodeReference | None = None) -> Callable[[Lowering], Rule]:
    """Make a rule of a function that gets only covered nodes, with their attributes."""

    def make(lower: Lowering) -> Rule:
        @functools.wraps(lower)
        def apply(g: Site, node: ir.Node) -> Replacement:
            return lower(g, node, COVERAGE[node.op_type].checked_attributes(node))

        roots = (f"{DOMAIN}::{op_type}" for op_type in op_types)
        return rule(Stage.LOWER, *roots, reference=reference)(apply)

    return make


def window_of(node: ir.Node) -> Attributes:
    """The attributes of a convolution or a pool that its standard namesake has too."""
    given = attribute_values(node)
    return {name: given[name] for name in _CONVOLUTION | _POOL if name in given}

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
    """The names of the op's first inputs, separated by spaces. Later ones are not handled."""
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
            count = len(names.split())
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
    "BiasGelu": Coverage("A B", "C"),
    "BiasSplitGelu": Coverage("X bias", "Y"),
    "EmbedLayerNormalization": Coverage(
        "input_ids segment_ids word_embedding position_embedding segment_embedding gamma beta"
        " mask position_ids",
        "output mask_index embedding_sum",
        _EPSILON,
        {"mask_index_type": (1, 0)},
    ),
    "FastGelu": Coverage("X bias", "Y"),
    "FusedMatMul": Coverage(
        "A B", "Y", {"alpha": 1}, _TRANSPOSES | {"transBatchA": _FLAG, "transBatchB": _FLAG}
    ),
    "GatherBlockQuantized": Coverage(
        "data indices scales zero_points",
        "output",
        {"block_size": 128},
        {"bits": (4, 2, 8), "gather_axis": (0, -2), "quantize_axis": (1, -1)},
    ),
    "Gelu": Coverage("X", "Y"),
    "GemmFastGelu": Coverage("X W bias", "Y"),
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
    "MatMulNBits": Coverage(
        "A B scales zero_points g_idx bias",
        "Y",
        {"K": REQUIRED, "N": REQUIRED, "block_size": REQUIRED, "accuracy_level": 0},
        {"bits": (4, 2, 8), "weight_prepacked": _OFF},
    ),
    "MultiHeadAttention": Coverage(
        "query key value bias key_padding_mask attention_bias past_key past_value",
        "output present_key present_value qk",
        _ATTENTION,
        {"unidirectional": _FLAG},
    ),
    "QuickGelu": Coverage("X", "Y", {"alpha": 1.702}),
    "RotaryEmbedding": Coverage(
        "input position_ids cos_cache sin_cache",
        "output",
        {"num_heads": 0, "rotary_embedding_dim": 0},
        {"interleaved": _FLAG, "is_packed_batching": _OFF, "scale": (1,)},
    ),
    "SkipLayerNormalization": Coverage("input skip gamma beta bias", _SKIP_OUTPUTS, _EPSILON),
    "SkipSimplifiedLayerNormalization": Coverage("input skip gamma bias", _SKIP_OUTPUTS, _EPSILON),
    "TransposeMatMul": Coverage("A B", "Y", {"alpha": 1}, _TRANSPOSES),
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

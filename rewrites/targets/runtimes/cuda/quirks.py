"""The nodes that the CUDA provider hands to the CPU although its registry has a kernel.

They are those of `GetCapability` in onnxruntime's cuda_execution_provider.cc.
"""

import onnx_ir as ir

from opwright.graph.constants import is_constant
from opwright.rewrites.targets.quirks import attribute_of, has_uneven_pads, input_at, limit

_RECURRENT = "GRU LSTM RNN"
_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"], "RNN": ["tanh"]}


def _has_own_activations(node: ir.Node) -> bool:
    given = [each.lower() for each in attribute_of(node, "activations") or ()]
    has_parameters = any(name.startswith("activation_") for name in node.attributes)
    return has_parameters or given != (2 * _ACTIVATIONS[node.op_type])[: len(given)]


QUIRKS = (
    limit(
        "ArgMax ArgMin",
        "the CUDA provider leaves select_last_index=1 to the CPU",
        lambda node: bool(attribute_of(node, "select_last_index")),
    ),
    limit(
        "ConvTranspose",
        "the CUDA provider leaves it to the CPU if its padding is uneven or automatic",
        lambda node: has_uneven_pads(node) or "SAME" in str(attribute_of(node, "auto_pad")),
    ),
    limit(
        _RECURRENT,
        "the CUDA provider leaves it to the CPU unless it has the default activations",
        _has_own_activations,
    ),
    limit(
        _RECURRENT,
        "the CUDA provider leaves it to the CPU if it has a clip",
        lambda node: "clip" in node.attributes,
    ),
    limit(
        _RECURRENT,
        "onnxruntime has no kernel for it with layout=1",
        lambda node: bool(attribute_of(node, "layout")),
    ),
    limit(
        "GRU",
        "the CUDA provider leaves it to the CPU unless linear_before_reset=1",
        lambda node: attribute_of(node, "linear_before_reset") != 1,
    ),
    limit(
        "LSTM",
        "the CUDA provider leaves it to the CPU if it has peepholes or input_forget=1",
        lambda node: input_at(node, 7) is not None or bool(attribute_of(node, "input_forget")),
    ),
    limit(
        "com.microsoft::NhwcConv",
        "the CUDA provider leaves it to the CPU unless its weights are constant",
        lambda node, facts: not is_constant(input_at(node, 1), facts),
        reads_facts=True,
    ),
)

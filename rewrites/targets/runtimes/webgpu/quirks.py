"""What the WebGPU provider gets wrong although it has a kernel."""

import onnx_ir as ir

from opwright.graph.facts import constant_of
from opwright.graph.matching import made_by
from opwright.rewrites.targets import contrib_forms
from opwright.rewrites.targets.objections import Objection
from opwright.rewrites.targets.quirks import (
    Quirk,
    attribute_of,
    has_further_outputs,
    input_at,
    is_dilated,
    is_empty,
    limit,
)
from opwright.rewrites.targets.runtimes.webgpu.contrib import FORMS

_LAST_OPSET_WITH_CAST = 27


def _wraps_after_cropping(node: ir.Node) -> bool:
    pads = constant_of(input_at(node, 1))
    return attribute_of(node, "mode") == "wrap" and pads is not None and bool((pads < 0).any())


QUIRKS = (
    contrib_forms.other_forms("WebGPU", FORMS),
    limit("MaxPool", "WebGPU's MaxPool gives no indices", has_further_outputs),
    limit(
        "Gemm MatMul ReduceLogSumExp ReduceMax ReduceMin",
        "WebGPU fails on an empty input",
        lambda node: is_empty(node.inputs[0]) and not is_empty(node.outputs[0]),
    ),
    Quirk(
        ("AveragePool",),
        lambda node: is_dilated(node) and "SAME" in str(attribute_of(node, "auto_pad")),
        Objection("onnxruntime's auto_pad ignores dilations"),
    ),
    Quirk(
        ("CastLike",),
        lambda node, facts: facts.opset > _LAST_OPSET_WITH_CAST,
        Objection("WebGPU has no kernel for the Cast that it stands for at this opset"),
        reads_facts=True,
    ),
    Quirk(
        ("DequantizeLinear",),
        lambda node: bool(made_by(node.inputs[0], "QuantizeLinear")),
        Objection("WebGPU has no kernel for the QuantizeLinear of this pair"),
    ),
    Quirk(("Pad",), _wraps_after_cropping, Objection("WebGPU wraps around what it has cropped")),
)

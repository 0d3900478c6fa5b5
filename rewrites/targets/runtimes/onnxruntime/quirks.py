"""What onnxruntime gets wrong although it has a kernel."""

import onnx_ir as ir

from opwright.graph.facts import constant_of
from opwright.graph.matching import made_by
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name
from opwright.rewrites.targets.objections import Objection, wrong_result
from opwright.rewrites.targets.quirks import (
    Quirk,
    attribute_of,
    gives_causal_scores,
    input_at,
    rank_of,
    size_at,
)


def _chooses_negative_zero(node: ir.Node) -> bool:
    chosen = constant_of(input_at(node, 1))
    return chosen is not None and dtypes.has_negative_zero(chosen)


def _clips_a_relu(node: ir.Node) -> bool:
    value = input_at(node, 0)
    while (source := made_by(value, "Identity")) is not None:
        value = input_at(source, 0)
    if made_by(value, "Relu") is None:
        return False
    bound = constant_of(input_at(node, 1))
    return bound is not None and bound.dtype not in (dtypes.FLOAT32, dtypes.FLOAT16)


def _has_short_mask(node: ir.Node) -> bool:
    covered, keys = size_at(input_at(node, 3), -1), size_at(input_at(node, 1), -2)
    return covered is not None and keys is not None and covered < keys


def _pads_a_dilated_window(node: ir.Node) -> bool:
    is_dilated = max(attribute_of(node, "dilations") or [1]) > 1
    return is_dilated and str(attribute_of(node, "auto_pad")).startswith("SAME")


def _shares_angles_across_a_batch(node: ir.Node) -> bool:
    has_one_row = input_at(node, 3) is None and size_at(input_at(node, 1), 0) == 1
    return has_one_row and size_at(input_at(node, 0), 0) != 1


def is_swallowed_by_a_layer_norm(cast: ir.Node) -> bool:
    """onnxruntime fuses a spelled-out layer norm with the Cast before it, whatever its types."""
    source, result = element_type(input_at(cast, 0)), element_type(cast.outputs[0])
    opset = cast.graph.opset_imports.get("", 17) if cast.graph else 17
    # Before ONNX had the op, onnxruntime's own took a mix of these two.
    if source == result or (opset < 17 and {source, result} == {dtypes.FLOAT16, dtypes.FLOAT32}):
        return False
    if sorted(map(op_name, cast.outputs[0].consumers())) != ["ReduceMean", "Sub"]:
        return False
    nodes = [cast]
    for op in ("ReduceMean", "Sub", "Pow", "ReduceMean", "Add", "Sqrt", "Div", "Mul", "Add"):
        readers = (reader for node in nodes for reader in node.outputs[0].consumers())
        nodes = [reader for reader in readers if op_name(reader) == op]
    return bool(nodes)


QUIRKS = (
    Quirk(
        ("ConvInteger",),
        lambda node: (size_at(input_at(node, 3), 0) or 1) > 1,
        Objection("onnxruntime takes only one zero point for the weights"),
    ),
    Quirk(
        ("Cast",),
        is_swallowed_by_a_layer_norm,
        Objection("onnxruntime fails while it fuses this Cast into the layer norm that follows"),
    ),
    Quirk(
        ("RotaryEmbedding",),
        _shares_angles_across_a_batch,
        wrong_result("onnxruntime fails on a batch of several that share one row of angles"),
    ),
    Quirk(
        ("Range",),
        lambda node: any(map(rank_of, node.inputs)),
        Objection("onnxruntime refuses a Range whose inputs it finds not to be scalars"),
    ),
    Quirk(
        ("Attention",),
        _has_short_mask,
        Objection("onnxruntime fails on a mask that is shorter than the keys"),
    ),
    Quirk(
        ("Attention",),
        gives_causal_scores,
        wrong_result("onnxruntime gives wrong masked scores when attention is causal"),
    ),
    Quirk(
        ("AveragePool",),
        _pads_a_dilated_window,
        wrong_result("onnxruntime's auto_pad ignores dilations"),
    ),
    Quirk(
        ("Softplus",),
        lambda node: element_type(input_at(node, 0)) == dtypes.FLOAT64,
        wrong_result("onnxruntime's Softplus overflows in float64 from 710 on"),
    ),
    Quirk(
        ("Where",),
        _chooses_negative_zero,
        wrong_result("onnxruntime's Where turns a chosen -0.0 into +0.0"),
    ),
    Quirk(
        ("Clip",),
        _clips_a_relu,
        Objection("onnxruntime fails while it fuses Relu with a Clip of this type"),
    ),
    Quirk(
        ("GRU", "LSTM", "RNN"),
        lambda node: bool(attribute_of(node, "layout")),
        Objection("onnxruntime has no kernel for it with layout=1"),
    ),
    Quirk(
        ("com.microsoft::MultiHeadAttention",),
        lambda node: 5 in (rank_of(input_at(node, 0)), rank_of(input_at(node, 1))),
        Objection("onnxruntime has no CPU kernel for packed queries, keys and values"),
    ),
)

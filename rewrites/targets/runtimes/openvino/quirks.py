"""What OpenVINO gets wrong although it has a kernel."""

import math

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import constant_of, shape_of
from opwright.graph.matching import made_by
from opwright.graph.removal import is_read
from opwright.models import dtypes
from opwright.models.graphs import element_type, nested_graphs, op_name, subgraphs
from opwright.rewrites.targets import contrib_forms
from opwright.rewrites.targets.objections import Objection, Severity, wrong_result
from opwright.rewrites.targets.quirks import (
    EVERY_OP,
    Quirk,
    attribute_of,
    counts_padding_in_ceil_mode,
    gives_causal_scores,
    input_at,
    is_empty,
    is_static,
    limit,
    may_start_a_window_past_the_end,
    rank_of,
    size_at,
)
from opwright.rewrites.targets.runtimes.openvino.contrib import FORMS

_WHOLE_FLOATS = 2**24


def _pads_quantized_values(node: ir.Node) -> bool:
    is_padded = any(attribute_of(node, "pads") or ()) and attribute_of(node, "count_include_pad")
    source = made_by(input_at(node, 0), "DequantizeLinear")
    if not is_padded or source is None or input_at(source, 2) is None:
        return False
    return (zero := constant_of(input_at(source, 2))) is None or bool(zero.any())


def _is_in_a_sixteen_bit_pair(node: ir.Node) -> bool:
    integers = node.outputs[0] if node.op_type == "QuantizeLinear" else input_at(node, 0)
    if integers is None or integers.dtype not in (ir.DataType.INT16, ir.DataType.UINT16):
        return False
    is_dequantized = "DequantizeLinear" in map(op_name, integers.consumers())
    return is_dequantized and made_by(integers, "QuantizeLinear") is not None


def _has_several_scales(node: ir.Node) -> bool:
    scales = (input_at(node, position) for position in (1, 4, 6))
    return any(rank_of(each) and shape_of(each) != (1,) for each in scales if each)


def _has_window(node: ir.Node) -> bool:
    sizes = (attribute_of(node, f"{side}_window_size") for side in ("left", "right"))
    return any(size is not None and size >= 0 for size in sizes)


def _is_floored_remainder_of_floats(node: ir.Node) -> bool:
    dtype = element_type(input_at(node, 0))
    return dtype is not None and dtypes.is_float(dtype) and not attribute_of(node, "fmod")


def _ranks_integers(node: ir.Node) -> bool:
    """Floats seldom tie, so they are let through."""
    dtype = element_type(input_at(node, 0))
    return dtype is not None and dtype.kind in "iu" and any(map(is_read, node.outputs[1:]))


def _reads_outer_values(node: ir.Node) -> bool:
    graphs = [graph for body in subgraphs(node) for graph in nested_graphs(body)]
    read = (value for graph in graphs for inner in graph for value in inner.inputs)
    return any(value is not None and value.graph not in graphs for value in read)


def _may_sum_past_whole_floats(node: ir.Node) -> bool:
    """A result that is only cast to floats is rounded just as much anyway."""
    (y,), weights = node.outputs, input_at(node, 1)
    casts = (made_by(each.outputs[0], "Cast") for each in y.consumers())
    if not y.is_graph_output() and all(each and _makes_floats(each) for each in casts):
        return False
    if node.op_type == "ConvInteger":
        sizes = [size_at(weights, axis) for axis in range(1, rank_of(weights) or 2)]
    else:
        sizes = [size_at(input_at(node, 0), -1) or size_at(weights, -2)]
    return math.prod(size or _WHOLE_FLOATS for size in sizes) * 255**2 > _WHOLE_FLOATS


def _makes_floats(node: ir.Node) -> bool:
    return bool((dtype := node.outputs[0].dtype) and dtype.is_floating_point())


def _has_blocks_but_no_zero_point(node: ir.Node) -> bool:
    return bool(attribute_of(node, "block_size")) and input_at(node, 2) is None


def _may_have_no_elements_to_compare(node: ir.Node) -> bool:
    x = node.inputs[0]
    is_by_element = "axis" not in node.attributes or rank_of(x) == 1
    return is_by_element and (is_empty(x) or not is_static(x))


QUIRKS = (
    contrib_forms.other_forms("OpenVINO", FORMS),
    limit(
        "Col2Im",
        "OpenVINO has a kernel only for two spatial axes",
        lambda node: size_at(node.inputs[1], 0) not in (None, 2),
    ),
    limit(
        "GridSample",
        "OpenVINO has a kernel only for two spatial axes",
        lambda node: rank_of(node.inputs[0]) not in (None, 4),
    ),
    limit(
        "Dropout",
        "OpenVINO needs training_mode to be a constant false",
        lambda node: input_at(node, 2) is not None and constant_of(node.inputs[2]) != np.False_,
    ),
    limit(
        "QuantizeLinear",
        "OpenVINO quantizes by blocks only with a zero point",
        _has_blocks_but_no_zero_point,
    ),
    Quirk(
        ("Unique",),
        _may_have_no_elements_to_compare,
        wrong_result("OpenVINO's Unique crashes or gives a wrong shape if its input is empty"),
    ),
    Quirk(
        ("ConvInteger", "MatMulInteger"),
        _may_sum_past_whole_floats,
        wrong_result("OpenVINO adds the products in float32, which is inexact above 2^24"),
    ),
    Quirk(
        ("Einsum", "Gemm", "MatMul"),
        lambda node: bool(node.outputs[0].dtype and node.outputs[0].dtype.is_integer()),
        Objection(
            "OpenVINO multiplies integer matrices in float32, which is inexact above 2^24",
            Severity.UNAVOIDABLY_WRONG,
        ),
    ),
    Quirk(
        ("Attention",),
        _has_window,
        wrong_result("OpenVINO ignores the window of Attention"),
    ),
    Quirk(
        ("Attention",),
        gives_causal_scores,
        wrong_result("OpenVINO gives wrong masked scores when attention is causal"),
    ),
    Quirk(
        ("DequantizeLinear", "QuantizeLinear"),
        _is_in_a_sixteen_bit_pair,
        wrong_result("OpenVINO drops a 16-bit QDQ pair, and with it the clipping to its range"),
    ),
    Quirk(
        ("QLinearConv",),
        lambda node: bool(rank_of(input_at(node, 4))),
        Objection("OpenVINO applies a vector of weight scales to the wrong axis"),
    ),
    Quirk(
        ("QLinearMatMul",),
        _has_several_scales,
        Objection("OpenVINO takes only one scale for each matrix"),
    ),
    Quirk(
        ("AveragePool",),
        _pads_quantized_values,
        wrong_result("OpenVINO pads quantized values with 0 instead of their zero point"),
    ),
    Quirk(
        ("AveragePool",),
        counts_padding_in_ceil_mode,
        Objection("OpenVINO divides a window that reaches past the padding by its full size"),
    ),
    Quirk(
        ("MaxPool",),
        may_start_a_window_past_the_end,
        wrong_result("OpenVINO keeps a window that starts past the end of its input"),
    ),
    Quirk(
        ("Add",),
        lambda node: all(made_by(each, "DequantizeLinear") for each in node.inputs),
        Objection(
            "OpenVINO may add before it rounds an operand, which moves the sum by half a step",
            Severity.UNAVOIDABLY_WRONG,
        ),
    ),
    Quirk(
        ("Mod",),
        _is_floored_remainder_of_floats,
        Objection("OpenVINO has no kernel for floats with fmod=0"),
    ),
    Quirk(
        ("TopK",),
        _ranks_integers,
        wrong_result("OpenVINO's TopK does not keep equal values in order"),
    ),
    Quirk(
        ("Compress",),
        lambda node: size_at(input_at(node, 1), 0) is None,
        Objection("OpenVINO's Compress needs a condition of known length"),
    ),
    Quirk(
        ("Scan",),
        _reads_outer_values,
        Objection("OpenVINO's Scan cannot read outer values"),
    ),
    Quirk(
        ("LSTM",),
        lambda node: input_at(node, 7) is not None,
        wrong_result("OpenVINO gives wrong results with peepholes"),
    ),
    Quirk(
        ("MeanVarianceNormalization",),
        lambda node: "epsilon" in node.attributes,
        wrong_result("OpenVINO ignores its epsilon"),
    ),
    Quirk(
        EVERY_OP,
        lambda node: any(each.dtype == ir.DataType.DOUBLE for each in node.outputs),
        Objection("OpenVINO computes float64 in float32", Severity.UNAVOIDABLY_WRONG),
    ),
)

"""What runtimes get wrong although their tables say that they have a kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir

from opwright.graph.facts import constant_of, shape_of
from opwright.graph.matching import made_by
from opwright.graph.removal import is_read
from opwright.models import dtypes
from opwright.models.graphs import element_type, nested_graphs, op_name, subgraphs
from opwright.rewrites.targets.objections import Objection, Severity, wrong_result

_EVERY_OP = ()


class Quirk(NamedTuple):
    runtime: str
    ops: tuple[str, ...]
    applies: Callable[[ir.Node], bool]
    objection: Objection


def find(runtime: str, node: ir.Node) -> Objection | None:
    quirks = _quirks_of(runtime, op_name(node))
    return next((quirk.objection for quirk in quirks if quirk.applies(node)), None)


@functools.cache
def _quirks_of(runtime: str, op: str) -> list[Quirk]:
    own = (quirk for quirk in QUIRKS if quirk.runtime == runtime)
    return [quirk for quirk in own if op in quirk.ops or quirk.ops == _EVERY_OP]


def _input(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def _rank(value: ir.Value | None) -> int | None:
    shape = None if value is None else shape_of(value)
    return None if shape is None else len(shape)


def _chooses_negative_zero(node: ir.Node) -> bool:
    chosen = constant_of(_input(node, 1))
    return chosen is not None and dtypes.has_negative_zero(chosen)


def _clips_a_relu(node: ir.Node) -> bool:
    value = _input(node, 0)
    while (source := made_by(value, "Identity")) is not None:
        value = _input(source, 0)
    if made_by(value, "Relu") is None:
        return False
    bound = constant_of(_input(node, 1))
    return bound is not None and bound.dtype not in (dtypes.FLOAT32, dtypes.FLOAT16)


def _attribute(node: ir.Node, name: str) -> Any:
    return node.attributes[name].value if name in node.attributes else None


def _size(value: ir.Value | None, axis: int) -> int | None:
    shape = (None if value is None else shape_of(value)) or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None


def _has_short_mask(node: ir.Node) -> bool:
    covered, keys = _size(_input(node, 3), -1), _size(_input(node, 1), -2)
    return covered is not None and keys is not None and covered < keys


def _gives_causal_scores(node: ir.Node) -> bool:
    is_asked_for = len(node.outputs) > 3 and _attribute(node, "qk_matmul_output_mode") == 2
    return is_asked_for and bool(_attribute(node, "is_causal"))


def _pads_a_dilated_window(node: ir.Node) -> bool:
    is_dilated = max(_attribute(node, "dilations") or [1]) > 1
    return is_dilated and str(_attribute(node, "auto_pad")).startswith("SAME")


def _pads_quantized_values(node: ir.Node) -> bool:
    is_padded = any(_attribute(node, "pads") or ()) and _attribute(node, "count_include_pad")
    source = made_by(_input(node, 0), "DequantizeLinear")
    if not is_padded or source is None or _input(source, 2) is None:
        return False
    return (zero := constant_of(_input(source, 2))) is None or bool(zero.any())


def _is_in_a_sixteen_bit_pair(node: ir.Node) -> bool:
    integers = node.outputs[0] if node.op_type == "QuantizeLinear" else _input(node, 0)
    if integers is None or integers.dtype not in (ir.DataType.INT16, ir.DataType.UINT16):
        return False
    is_dequantized = "DequantizeLinear" in map(op_name, integers.consumers())
    return is_dequantized and made_by(integers, "QuantizeLinear") is not None


def _has_several_scales(node: ir.Node) -> bool:
    scales = (_input(node, position) for position in (1, 4, 6))
    return any(_rank(each) and shape_of(each) != (1,) for each in scales if each)


def _has_window(node: ir.Node) -> bool:
    sizes = (_attribute(node, f"{side}_window_size") for side in ("left", "right"))
    return any(size is not None and size >= 0 for size in sizes)


def _is_floored_remainder_of_floats(node: ir.Node) -> bool:
    dtype = element_type(_input(node, 0))
    return dtype is not None and dtypes.is_float(dtype) and not _attribute(node, "fmod")


def _ranks_integers(node: ir.Node) -> bool:
    """Floats seldom tie, so they are let through."""
    dtype = element_type(_input(node, 0))
    return dtype is not None and dtype.kind in "iu" and any(map(is_read, node.outputs[1:]))


def _reads_outer_values(node: ir.Node) -> bool:
    graphs = [graph for body in subgraphs(node) for graph in nested_graphs(body)]
    read = (value for graph in graphs for inner in graph for value in inner.inputs)
    return any(value is not None and value.graph not in graphs for value in read)


def _shares_angles_across_a_batch(node: ir.Node) -> bool:
    has_one_row = _input(node, 3) is None and _size(_input(node, 1), 0) == 1
    return has_one_row and _size(_input(node, 0), 0) != 1


def is_swallowed_by_a_layer_norm(cast: ir.Node) -> bool:
    """onnxruntime fuses a spelled-out layer norm with the Cast before it, whatever its types."""
    source, result = element_type(_input(cast, 0)), element_type(cast.outputs[0])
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
        "onnxruntime",
        ("Cast",),
        is_swallowed_by_a_layer_norm,
        Objection("onnxruntime fails while it fuses this Cast into the layer norm that follows"),
    ),
    Quirk(
        "onnxruntime",
        ("RotaryEmbedding",),
        _shares_angles_across_a_batch,
        wrong_result("onnxruntime fails on a batch of several that share one row of angles"),
    ),
    Quirk(
        "onnxruntime",
        ("Range",),
        lambda node: any(map(_rank, node.inputs)),
        Objection("onnxruntime refuses a Range whose inputs it finds not to be scalars"),
    ),
    Quirk(
        "onnxruntime",
        ("Attention",),
        _has_short_mask,
        Objection("onnxruntime fails on a mask that is shorter than the keys"),
    ),
    Quirk(
        "onnxruntime",
        ("Attention",),
        _gives_causal_scores,
        wrong_result("onnxruntime gives wrong masked scores when attention is causal"),
    ),
    Quirk(
        "onnxruntime",
        ("AveragePool",),
        _pads_a_dilated_window,
        wrong_result("onnxruntime's auto_pad ignores dilations"),
    ),
    Quirk(
        "onnxruntime",
        ("Softplus",),
        lambda node: element_type(_input(node, 0)) == dtypes.FLOAT64,
        wrong_result("onnxruntime's Softplus overflows in float64 from 710 on"),
    ),
    Quirk(
        "onnxruntime",
        ("Where",),
        _chooses_negative_zero,
        wrong_result("onnxruntime's Where turns a chosen -0.0 into +0.0"),
    ),
    Quirk(
        "onnxruntime",
        ("Clip",),
        _clips_a_relu,
        Objection("onnxruntime fails while it fuses Relu with a Clip of this type"),
    ),
    Quirk(
        "onnxruntime",
        ("GRU", "LSTM", "RNN"),
        lambda node: bool(_attribute(node, "layout")),
        Objection("onnxruntime has no kernel for it with layout=1"),
    ),
    Quirk(
        "onnxruntime",
        ("com.microsoft::MultiHeadAttention",),
        lambda node: 5 in (_rank(_input(node, 0)), _rank(_input(node, 1))),
        Objection("onnxruntime has no CPU kernel for packed queries, keys and values"),
    ),
    Quirk(
        "openvino",
        ("Attention",),
        _has_window,
        wrong_result("OpenVINO ignores the window of Attention"),
    ),
    Quirk(
        "openvino",
        ("Attention",),
        _gives_causal_scores,
        wrong_result("OpenVINO gives wrong masked scores when attention is causal"),
    ),
    Quirk(
        "openvino",
        ("DequantizeLinear", "QuantizeLinear"),
        _is_in_a_sixteen_bit_pair,
        wrong_result("OpenVINO drops a 16-bit QDQ pair, and with it the clipping to its range"),
    ),
    Quirk(
        "openvino",
        ("QLinearConv",),
        lambda node: bool(_rank(_input(node, 4))),
        Objection("OpenVINO applies a vector of weight scales to the wrong axis"),
    ),
    Quirk(
        "openvino",
        ("QLinearMatMul",),
        _has_several_scales,
        Objection("OpenVINO takes only one scale for each matrix"),
    ),
    Quirk(
        "openvino",
        ("AveragePool",),
        _pads_quantized_values,
        wrong_result("OpenVINO pads quantized values with 0 instead of their zero point"),
    ),
    Quirk(
        "openvino",
        ("Mod",),
        _is_floored_remainder_of_floats,
        Objection("OpenVINO has no kernel for floats with fmod=0"),
    ),
    Quirk(
        "openvino",
        ("TopK",),
        _ranks_integers,
        wrong_result("OpenVINO's TopK does not keep equal values in order"),
    ),
    Quirk(
        "openvino",
        ("Compress",),
        lambda node: _size(_input(node, 1), 0) is None,
        Objection("OpenVINO's Compress needs a condition of known length"),
    ),
    Quirk(
        "openvino",
        ("Scan",),
        _reads_outer_values,
        Objection("OpenVINO's Scan cannot read outer values"),
    ),
    Quirk(
        "openvino",
        ("LSTM",),
        lambda node: _input(node, 7) is not None,
        wrong_result("OpenVINO gives wrong results with peepholes"),
    ),
    Quirk(
        "openvino",
        ("MeanVarianceNormalization",),
        lambda node: "epsilon" in node.attributes,
        wrong_result("OpenVINO ignores its epsilon"),
    ),
    Quirk(
        "openvino",
        _EVERY_OP,
        lambda node: any(each.dtype == ir.DataType.DOUBLE for each in node.outputs),
        Objection("OpenVINO computes float64 in float32", Severity.UNAVOIDABLY_WRONG),
    ),
)

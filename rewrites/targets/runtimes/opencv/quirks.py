"""What OpenCV gets wrong although it has a kernel."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import constant_of, shape_of
from opwright.graph.matching import made_by
from opwright.models.graphs import element_type, op_name
from opwright.rewrites.targets.objections import Objection, Severity, wrong_result
from opwright.rewrites.targets.quirks import (
    Quirk,
    attribute_of,
    fails_when_empty,
    input_at,
    is_empty,
    is_lengthened,
    limit,
    may_index_from_the_end,
    rank_of,
)


def _may_scatter_more_than_it_holds(node: ir.Node) -> bool:
    axis = attribute_of(node, "axis") or 0
    if axis < 0:
        return True
    shapes = [each and shape_of(each) for each in node.inputs[:2]]
    held, given = (shape[axis] if shape else None for shape in shapes)
    if isinstance(held, int) and isinstance(given, int):
        return held < given
    return not is_lengthened(node.inputs[0]) and (held is None or held != given) and given != 1


def _ends_a_log_softmax(node: ir.Node) -> bool:
    value = node.inputs[1]
    for op in ("Log", "ReduceSum", "Exp"):
        if (source := made_by(value, op)) is None:
            return False
        value = source.inputs[0]
    return value is node.inputs[0]


def _ends_a_softmax_in_float64(node: ir.Node) -> bool:
    total = made_by(node.inputs[1], "ReduceSum")
    is_softmax = total and total.inputs[0] is node.inputs[0] and made_by(node.inputs[0], "Exp")
    return bool(is_softmax) and node.outputs[0].dtype == ir.DataType.DOUBLE


def _ends_a_group_norm_or_celu(node: ir.Node) -> bool:
    """The kernels that OpenCV puts in their place cannot take a scalar factor."""
    first, second = node.inputs
    grouped = made_by(first, "Reshape")
    if grouped and made_by(grouped.inputs[0], "InstanceNormalization"):
        return constant_of(second, 1) is not None
    activation = made_by(first, "Elu") or made_by(second, "Elu")
    return bool(activation and made_by(activation.inputs[0], "Div"))


def _may_saturate(node: ir.Node) -> bool:
    source, result = element_type(node.inputs[0]), element_type(node.outputs[0])
    if source is None or result is None or not {source.kind, result.kind} <= {"i", "u"}:
        return False
    shift = made_by(node.inputs[0], "Add")
    is_wrapped = shift and made_by(shift.inputs[0], "Mod")
    return result.itemsize <= 2 and not np.can_cast(source, result) and not is_wrapped


def _mended(ops: str, applies: Callable[..., bool], reason: str, rule: str) -> Quirk:
    objection = Objection(reason, Severity.WRONG_RESULT, rule)
    return Quirk(tuple(ops.split()), applies, objection)


QUIRKS = (
    Quirk(
        ("Scatter", "ScatterElements"),
        _may_scatter_more_than_it_holds,
        Objection(
            "OpenCV fails on a negative axis, and on more updates than the axis has elements",
            only_rule="scatter-into-a-longer-axis",
        ),
    ),
    fails_when_empty("OpenCV", "CumSum", "Gemm", "MatMul", "Softmax", on_pieces=True),
    Quirk(
        ("GatherND",),
        may_index_from_the_end,
        Objection("OpenCV misreads a negative index", only_rule="index-from-the-front"),
    ),
    Quirk(
        ("QuantizeLinear",),
        lambda node: "DequantizeLinear" in map(op_name, node.outputs[0].consumers()),
        Objection("OpenCV fails while it fuses some QDQ pairs", only_rule="quantize-as-arithmetic"),
    ),
    _mended("Cast", _may_saturate, "OpenCV's Cast saturates", "wrap-before-casting"),
    _mended(
        "Sub",
        _ends_a_log_softmax,
        "OpenCV fuses these nodes into its LogSoftmax, which gives -inf for very low scores",
        "hide-from-fusion",
    ),
    Quirk(
        ("Div",),
        _ends_a_softmax_in_float64,
        Objection(
            "OpenCV fuses these nodes into a Softmax that lacks float64",
            only_rule="hide-from-fusion",
        ),
    ),
    Quirk(
        ("Mul",),
        _ends_a_group_norm_or_celu,
        Objection("OpenCV fuses these nodes, and then fails", only_rule="hide-from-fusion"),
    ),
    Quirk(
        ("LogSoftmax",),
        lambda node: True,
        wrong_result("OpenCV takes the Log of a Softmax, which is -inf for very low scores"),
    ),
    limit("Attention", "OpenCV takes no lengths of keys", lambda node: bool(input_at(node, 6))),
    limit(
        "Gemm", "OpenCV takes only matrices", lambda node: rank_of(node.inputs[0]) not in (2, None)
    ),
    limit(
        "LinearAttention",
        "OpenCV ignores v_num_heads",
        lambda node: (
            attribute_of(node, "v_num_heads") not in (None, attribute_of(node, "kv_num_heads"))
        ),
    ),
    limit("CastLike", "OpenCV mistakes the type to cast a constant to", lambda node: True),
    limit("HammingWindow", "OpenCV uses other coefficients", lambda node: True),
    limit(
        "LinearAttention",
        "OpenCV gives no trajectory of states",
        lambda node: len(node.outputs) > 2,
    ),
    limit(
        "CausalConvWithState",
        "OpenCV mishandles a dilation",
        lambda node: attribute_of(node, "dilation") not in (None, 1),
    ),
    limit(
        "MaxUnpool",
        "OpenCV takes only images, and no output shape",
        lambda node: rank_of(node.inputs[0]) != 4 or bool(input_at(node, 2)),
    ),
    limit(
        "Shape",
        "OpenCV fails on a start past the end",
        lambda node: is_empty(node.outputs[0]) and bool(node.attributes),
    ),
)

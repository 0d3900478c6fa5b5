"""What QNN gets wrong, or will not compile, although its table has the op."""

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import Facts, constant_of, shape_of
from opwright.graph.inference import constant_integers
from opwright.graph.matching import made_by
from opwright.models.inputs import is_fixed
from opwright.rewrites.targets.objections import Severity
from opwright.rewrites.targets.quirks import attribute_of, input_at, is_empty, rank_of
from opwright.rewrites.targets.runtimes.qnn.faults import fault

_RESHAPING = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# At rank 5, and on floats.
_WITH_FIVE_AXES = """Abs Add AveragePool Cast Clip Concat Conv ConvTranspose Div Equal Exp Expand
    Gelu GlobalAveragePool InstanceNormalization IsNaN Less MatMul Mul Pad Pow RMSNormalization
    ReduceMean ReduceSum Relu Sigmoid Slice Softmax Split Sub Tanh Tile
    Transpose Where""".split()


@fault("", "has no empty tensors")
def _has_empty_tensor(node: ir.Node, facts: Facts) -> bool:
    data = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    varying = (each for each in node.inputs if each is not None and each.const_value is None)
    return any(map(is_empty, (*data, *varying, *node.outputs)))


@fault("", "takes this op and type only up to rank 4")
def _has_five_axes(node: ir.Node, facts: Facts) -> bool:
    high = [each for each in (*node.inputs, *node.outputs) if each and rank_of(each) == 5]
    if not high or node.op_type in _RESHAPING:
        edges = (each for each in high if each.is_graph_input() or each.is_graph_output())
        return any(each.dtype == ir.DataType.INT64 for each in edges)
    types = {each.dtype for each in high}
    if node.op_type in ("DequantizeLinear", "QuantizeLinear"):
        return False
    if node.op_type in ("Equal", "IsNaN", "Less", "Where"):
        types -= {ir.DataType.BOOL}
    is_grouped = (attribute_of(node, "group") or 1) > 1 or _is_dilated(node)
    are_floats = types <= {ir.DataType.FLOAT, ir.DataType.FLOAT16}
    return is_grouped or not are_floats or node.op_type not in _WITH_FIVE_AXES


@fault(
    "Cast Gather GatherND",
    "cannot give this node's int64 as an output",
    only_rule="copy-last-result",
)
def _ends_in_int64(node: ir.Node, facts: Facts) -> bool:
    x, (y,) = node.inputs[0], node.outputs
    copies = (each.outputs[0] for each in y.consumers() if each.op_type == "Identity")
    is_integer = x is not None and x.dtype in (ir.DataType.INT32, ir.DataType.INT64)
    is_plain = x is not None and x.is_graph_input() and rank_of(node.inputs[-1]) != 0
    is_spared = is_integer if node.op_type == "Cast" else is_plain
    ends = any(each.is_graph_output() for each in (y, *copies))
    return ends and y.dtype == ir.DataType.INT64 and not is_spared


@fault(
    "Gather GatherElements ScatterElements ScatterND",
    "misreads a negative index",
    only_rule="wrap-negative-indices",
)
def _may_have_negative_index(node: ir.Node, facts: Facts) -> bool:
    data, indices = node.inputs[:2]
    if data is None or indices is None or data.dtype is None:
        return False
    if node.op_type == "Gather" and (data.dtype.is_floating_point() or indices.const_value):
        return False
    if indices.const_value is not None:
        return bool((indices.const_value.numpy() < 0).any())
    while cast := made_by(indices, "Cast", "Reshape"):
        indices = cast.inputs[0]
    choice = made_by(indices, "Where")
    test = choice and made_by(choice.inputs[0], "Less")
    is_wrapped = choice and test and test.inputs[0] is choice.inputs[2]
    return not (test and is_wrapped and constant_of(test.inputs[1], 1) == 0)


@fault("GatherND", "cannot gather a scalar")
def _gathers_one(node: ir.Node, facts: Facts) -> bool:
    return rank_of(node.outputs[0]) == 0


@fault("TopK", "reorders equal values", only_rule="top-k-by-comparison")
def _sorts_integers(node: ir.Node, facts: Facts) -> bool:
    return (dtype := node.outputs[0].dtype) is not None and dtype.is_integer()


def _is_dilated(node: ir.Node) -> bool:
    return any(each > 1 for each in attribute_of(node, "dilations") or ())


@fault("AveragePool ConvTranspose LpPool MaxPool", "takes no dilations here")
def _has_dilations(node: ir.Node, facts: Facts) -> bool:
    return _is_dilated(node)


@fault("AveragePool", "gives wrong averages with this padding")
def _has_wide_padding(node: ir.Node, facts: Facts) -> bool:
    widest = max(attribute_of(node, "pads") or [0])
    is_counted = attribute_of(node, "count_include_pad") and rank_of(node.inputs[0]) != 4
    return widest > (0 if is_counted else 1) or "SAME" in (attribute_of(node, "auto_pad") or "")


def _amounts(pad: ir.Node) -> list[int]:
    return list(constant_integers(pad, 1, "pads") or [0, 0])


@fault("Pad", "gives arbitrary numbers for the edge of the last axis")
def _repeats_last_edge(node: ir.Node, facts: Facts) -> bool:
    is_padded = np.reshape(_amounts(node), (2, -1))[:, -1].any()
    return attribute_of(node, "mode") == "edge" and bool(is_padded)


@fault("CumSum", "sums only forwards, with each element itself")
def _sums_otherwise(node: ir.Node, facts: Facts) -> bool:
    return bool(attribute_of(node, "exclusive") or attribute_of(node, "reverse"))


@fault("AveragePool MaxPool", "mishandles strides with padding as wide as the window")
def _is_padded_by_a_window(node: ir.Node, facts: Facts) -> bool:
    totals = np.reshape(attribute_of(node, "pads") or [0, 0], (2, -1)).sum(axis=0)
    if pad := made_by(node.inputs[0], "Pad"):  # which onnxruntime moves into the pool
        totals = totals + np.reshape(_amounts(pad), (2, -1)).sum(axis=0)[-1]
    is_strided = np.greater(attribute_of(node, "strides") or 1, 1)
    return bool((is_strided & (totals >= attribute_of(node, "kernel_shape"))).any())


@fault("MaxPool", "takes no ceil_mode with gaps between the windows")
def _has_gaps(node: ir.Node, facts: Facts) -> bool:
    strides = attribute_of(node, "strides") or 1
    has_gaps = np.less(attribute_of(node, "kernel_shape"), strides).any()
    return bool(has_gaps and attribute_of(node, "ceil_mode"))


@fault("Resize", "resizes only images, by their sizes alone, and finds other nearest pixels")
def _resizes_otherwise(node: ir.Node, facts: Facts) -> bool:
    return not _can_resize(node, facts)


def _can_resize(node: ir.Node, facts: Facts) -> bool:
    x, result = node.inputs[0], _declared_shape(node, facts) or shape_of(node.outputs[0])
    before, after = (x and shape_of(x)) or (), result or ()
    if len(before) != 4 or not all(isinstance(size, int) for size in (*before, *after)):
        return False
    ratios = np.divide(after, before)  # type: ignore[arg-type]
    scales = constant_of(input_at(node, 2 if facts.opset > 10 else 1))
    if scales is not None and scales.size and not np.array_equal(scales, ratios):
        return False
    coordinates = attribute_of(node, "coordinate_transformation_mode") or "half_pixel"
    is_whole = not (ratios % 1).any()
    if scales is None and input_at(node, 2):  # which only an input of the model gives
        is_sure = is_whole or coordinates == "align_corners"
        if not is_sure or attribute_of(node, "mode") == "cubic":
            return False
    if coordinates == "pytorch_half_pixel" and 1 in after[2:]:
        return False
    if (ratios[:2] != 1).any() or coordinates in ("half_pixel_symmetric", "tf_crop_and_resize"):
        return False
    if attribute_of(node, "antialias") or attribute_of(node, "exclude_outside"):
        return False
    if (attribute_of(node, "mode") or "nearest") != "nearest":
        return attribute_of(node, "cubic_coeff_a") in (None, -0.75)
    rounding = attribute_of(node, "nearest_mode") or "round_prefer_floor"
    if coordinates == "asymmetric":
        return rounding == "floor"
    return is_whole and "half_pixel" in coordinates and rounding == "round_prefer_floor"


def _declared_shape(node: ir.Node, facts: Facts) -> tuple[int, ...] | None:
    """That of an output of the model, if an input of the model decides it."""
    settings = [each for each in node.inputs[1:] if each and each.const_value is None]
    (y,), declared = node.outputs, facts.declared_type_and_shape(node.outputs[0])[1]
    if not settings or not all(each.is_graph_input() for each in settings):
        return None
    is_fixed_output = y.is_graph_output() and declared is not None and all(map(is_fixed, declared))
    return declared.numpy() if declared is not None and is_fixed_output else None


def takes_the_declared_shape(node: ir.Node, facts: Facts) -> bool:
    """QNN reads such a node's shape from the file's declaration, and not from its input."""
    if node.domain or node.op_type not in ("Reshape", "Resize", "Squeeze", "Unsqueeze"):
        return False
    shape = _declared_shape(node, facts)
    if shape is None or 0 in shape or len(shape) > 5 or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    return node.op_type != "Resize" or _can_resize(node, facts)


QUIRKS = (
    _has_empty_tensor,
    _has_five_axes,
    _gathers_one,
    _may_have_negative_index,
    _ends_in_int64,
    _sorts_integers,
    _has_dilations,
    _has_wide_padding,
    _is_padded_by_a_window,
    _has_gaps,
    _repeats_last_edge,
    _sums_otherwise,
    _resizes_otherwise,
    fault(
        "Reshape Resize Squeeze Unsqueeze",
        "gives the shape that the file declares, whatever the input asks for",
        Severity.UNAVOIDABLY_WRONG,
    )(takes_the_declared_shape),
)

"""The limits of the Core ML provider's op builders that depend on shapes or on values."""

import math

import onnx_ir as ir

from opwright.graph import schemas
from opwright.graph.constants import is_constant
from opwright.graph.facts import Facts, constant_of, shape_of
from opwright.rewrites.targets.objections import Objection
from opwright.rewrites.targets.quirks import (
    EVERY_OP,
    Quirk,
    attribute_of,
    by_axis,
    has_further_outputs,
    input_at,
    is_dilated,
    is_empty,
    is_static,
    limit,
    rank_of,
    size_at,
)

_NEWEST_VERSION = 24
_LONGEST_CONVOLVED_AXIS = 16384


def _is_too_new(node: ir.Node, facts: Facts) -> bool:
    schema = None if node.domain else schemas.find(node.op_type, facts.opset)
    return schema is not None and schema.since_version > _NEWEST_VERSION


def _reads_nothing(node: ir.Node) -> bool:
    """Resize's unused inputs may be empty."""
    return any(map(is_empty, node.inputs[:1] if node.op_type == "Resize" else node.inputs))


def _needs_a_static_shape(node: ir.Node, facts: Facts) -> bool:
    if node.op_type == "Softmax":
        is_needed = facts.opset < 13
    elif node.op_type == "DepthToSpace":
        is_needed = attribute_of(node, "mode") == "CRD"
    else:
        is_needed = node.op_type != "Gather" or rank_of(node.inputs[1]) == 0
    return is_needed and not is_static(node.inputs[0])


def _convolves_a_long_axis(node: ir.Node) -> bool:
    values = [*node.inputs[:2], *(node.outputs if node.op_type != "ConvTranspose" else ())]
    sizes = (size for value in values if value for size in shape_of(value) or ())
    return any(isinstance(size, int) and size > _LONGEST_CONVOLVED_AXIS for size in sizes)


def _pads_unequally(node: ir.Node) -> bool:
    is_extended = any(attribute_of(node, "output_padding") or ())
    return is_extended or len(set(attribute_of(node, "pads") or ())) > 1


def _clips_to_one_value(node: ir.Node) -> bool:
    low, high = (constant_of(input_at(node, position)) for position in (1, 2))
    return low is not None and high is not None and bool(low == high)


def _indexes_a_dynamic_axis(node: ir.Node) -> bool:
    depth = size_at(node.inputs[1], -1)
    return depth is None or any(size_at(node.inputs[0], axis) is None for axis in range(depth))


def _has_a_bias_for_each_row(node: ir.Node) -> bool:
    bias = input_at(node, 2)
    one_row = (1, size_at(node.outputs[0], 1))
    return bias is not None and rank_of(bias) == 2 and shape_of(bias) != one_row


def _reflects_unaligned_samples(node: ir.Node) -> bool:
    is_aligned = attribute_of(node, "align_corners")
    return attribute_of(node, "padding_mode") == "reflection" and not is_aligned


def _has_other_slopes(node: ir.Node) -> bool:
    channels, slope = size_at(node.inputs[0], -3), node.inputs[1]
    if channels in (None, 1) or slope is None or not is_static(slope):
        return True
    shape = shape_of(slope) or ()
    return shape != (channels, 1, 1) and any(size != 1 for size in shape)


def _pads_otherwise(node: ir.Node) -> bool:
    pads, axes = constant_of(node.inputs[1]), constant_of(input_at(node, 3))
    if pads is None or (pads < 0).any():
        return pads is not None
    widest = by_axis(node, pads.reshape(2, -1).max(0), None if axes is None else axes.tolist())
    return attribute_of(node, "mode") == "reflect" and any(
        width >= (size_at(node.inputs[0], axis) or 0) or (width and axis < -2)
        for axis, width in widest.items()
    )


def _resizes_other_axes(node: ir.Node) -> bool:
    """Or by a factor that is neither whole nor one over a divisor of the size."""
    x, axes = node.inputs[0], attribute_of(node, "axes")
    if (sizes := constant_of(input_at(node, 3))) is not None:
        wanted = by_axis(node, sizes.tolist(), axes)
        return any(axis < -2 and size != size_at(x, axis) for axis, size in wanted.items())
    if (scales := constant_of(input_at(node, 2))) is None:
        return False
    factors = by_axis(node, scales.tolist(), axes)
    last = [(factors.pop(axis, 1.0), size_at(x, axis)) for axis in (-2, -1)]
    if any(each != 1 for each in factors.values()) or not all(size for _, size in last):
        return True
    grows = all(factor >= 1 and factor.is_integer() for factor, _ in last)
    return not grows and not all(_divides(1 / factor, size or 0) for factor, size in last)


def _divides(step: float, size: int) -> bool:
    return math.isclose(step, round(step), rel_tol=1e-6) and size % round(step) == 0


def _samples_otherwise(node: ir.Node) -> bool:
    mapping = attribute_of(node, "coordinate_transformation_mode") or "half_pixel"
    if attribute_of(node, "mode") != "linear":
        return mapping != "asymmetric" or attribute_of(node, "nearest_mode") != "floor"
    if mapping == "pytorch_half_pixel":
        return any((size_at(node.outputs[0], axis) or 0) < 2 for axis in (-2, -1))
    has_sizes = input_at(node, 3) is not None
    return mapping not in ("align_corners", "half_pixel", *["asymmetric"] * has_sizes)


def _splits_otherwise(node: ir.Node) -> bool:
    size = size_at(node.inputs[0], node.attributes.get_int("axis", 0))
    return size is None or len(node.outputs) < 2 or any(map(is_empty, node.outputs))


def _has_residual_or_varying_bias(node: ir.Node, facts: Facts) -> bool:
    return input_at(node, 3) is not None or not is_constant(input_at(node, 2), facts)


QUIRKS = (
    Quirk(
        EVERY_OP,
        _is_too_new,
        Objection(f"the Core ML provider takes no version of an op after {_NEWEST_VERSION}"),
        reads_facts=True,
        is_missing_kernel=True,
    ),
    Quirk(
        EVERY_OP, _reads_nothing, Objection("Core ML takes no empty tensor"), is_missing_kernel=True
    ),
    limit(
        "DepthToSpace Gather Reshape Slice Softmax",
        "the Core ML provider needs a static shape here, which --static gives",
        _needs_a_static_shape,
        reads_facts=True,
    ),
    limit("AveragePool MaxPool", "Core ML has no dilated pooling", is_dilated),
    limit(
        "BatchNormalization LayerNormalization MaxPool",
        "the Core ML provider gives only its first output",
        has_further_outputs,
    ),
    limit("Clip", "the Core ML provider needs two different bounds", _clips_to_one_value),
    limit("Concat", "the Core ML provider needs two inputs", lambda node: len(node.inputs) < 2),
    limit(
        "Conv ConvTranspose com.microsoft::FusedConv",
        f"Core ML convolves no tensor with an axis of over {_LONGEST_CONVOLVED_AXIS}",
        _convolves_a_long_axis,
    ),
    limit(
        "ConvTranspose",
        "the Core ML provider needs the same padding everywhere, and no output_padding",
        _pads_unequally,
    ),
    limit(
        "com.microsoft::FusedConv",
        "the Core ML provider takes only a constant bias, and no residual",
        _has_residual_or_varying_bias,
        reads_facts=True,
    ),
    limit(
        "Gather",
        "the Core ML provider takes a scalar index only up to rank 4",
        lambda node: (rank_of(node.inputs[0]), rank_of(node.inputs[1])) == (5, 0),
    ),
    limit("GatherND", "the Core ML provider indexes only static axes", _indexes_a_dynamic_axis),
    limit("Gemm", "the Core ML provider takes a bias of one row", _has_a_bias_for_each_row),
    limit(
        "GridSample",
        "the Core ML provider reflects only with align_corners=1",
        _reflects_unaligned_samples,
    ),
    limit(
        "MatMul",
        "the Core ML provider does not multiply a matrix and a vector",
        lambda node: [rank_of(each) for each in node.inputs].count(1) == 1,
    ),
    limit(
        "PRelu",
        "the Core ML provider takes one slope, or one for each of several channels",
        _has_other_slopes,
    ),
    limit(
        "Pad",
        "the Core ML provider does not crop, and reflects only within the last two of static axes",
        _pads_otherwise,
    ),
    limit(
        "Pow",
        "the Core ML provider needs a base and an exponent of one type",
        lambda node: len({each.dtype for each in node.inputs if each}) > 1,
    ),
    limit(
        "Reshape Shape Slice Tile",
        "the Core ML provider gives no empty result, nor a scalar from Reshape",
        lambda node: is_empty(node.outputs[0]) or rank_of(node.outputs[0]) == 0,
    ),
    limit(
        "Resize",
        "the Core ML provider resizes only the last two axes, to sizes or by whole factors",
        _resizes_other_axes,
    ),
    limit(
        "Resize",
        "the Core ML provider lacks this way of choosing the coordinates to sample",
        _samples_otherwise,
    ),
    limit(
        "Split",
        "the Core ML provider splits only a static axis, into several pieces that are not empty",
        _splits_otherwise,
    ),
)

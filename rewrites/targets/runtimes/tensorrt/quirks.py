"""The limits of TensorRT's ONNX parser that depend on more than one attribute or type."""

import onnx_ir as ir

from opwright.graph.facts import constant_of, shape_of
from opwright.graph.matching import integer_in
from opwright.rewrites.targets.quirks import (
    attribute_of,
    by_axis,
    has_further_outputs,
    has_uneven_pads,
    input_at,
    is_computed,
    is_dilated,
    is_static,
    limit,
    rank_of,
    size_at,
)

_LARGEST_K = 3840
_MOST_SCALES = 2**26
_INTERPOLATED_AXES = {"linear": 3, "cubic": 2}
_QDQ = "DequantizeLinear QuantizeLinear"
_REDUCTIONS = " ".join(
    f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
)


def _may_be_training(node: ir.Node) -> bool:
    mode = input_at(node, 2)
    return is_computed(mode) or bool(constant_of(mode))


def _keeps_a_cache(node: ir.Node) -> bool:
    return len(node.outputs) > 1 or any(each is not None for each in node.inputs[4:])


def _has_unlike_directions(node: ir.Node) -> bool:
    names = ("activations", "activation_alpha", "activation_beta")
    lists = [list(attribute_of(node, name) or ()) for name in names]
    is_bidirectional = attribute_of(node, "direction") == "bidirectional"
    return is_bidirectional and any(each != 2 * each[: len(each) // 2] for each in lists)


def _has_a_scale_that_is_not_positive(node: ir.Node) -> bool:
    scales = constant_of(input_at(node, 1), _MOST_SCALES)
    return scales is not None and not (scales > 0).all()


def _packs_an_odd_count(node: ir.Node) -> bool:
    codes = node.outputs[0] if node.op_type == "QuantizeLinear" else input_at(node, 0)
    if codes is None or codes.dtype is None or codes.dtype.bitwidth != 4 or rank_of(codes) is None:
        return False
    return all(isinstance(size, int) and size % 2 for size in shape_of(codes) or ())


def _interpolates_too_many_axes(node: ir.Node) -> bool:
    most = _INTERPOLATED_AXES.get(attribute_of(node, "mode"))
    scales = constant_of(input_at(node, 1 if len(node.inputs) == 2 else 2))
    if most is None or scales is None:
        return False
    factors = by_axis(node, scales.tolist(), attribute_of(node, "axes"))
    return any(axis < -most and factor != 1 for axis, factor in factors.items())


def _scales_some_axes_at_run_time(node: ir.Node) -> bool:
    axes, every = attribute_of(node, "axes"), list(range(rank_of(input_at(node, 0)) or 0))
    return axes is not None and list(axes) != every and is_computed(input_at(node, 2))


def _rounds_tensorflows_pixels_otherwise(node: ir.Node) -> bool:
    is_tensorflows = attribute_of(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn"
    return is_tensorflows and attribute_of(node, "nearest_mode") not in (None, "round_prefer_floor")


def _is_floored_remainder_of_floats(node: ir.Node) -> bool:
    dtype = node.outputs[0].dtype
    return dtype is not None and dtype.is_floating_point() and not attribute_of(node, "fmod")


QUIRKS = (
    limit("AveragePool LpPool MaxPool", "TensorRT has no dilated pooling", is_dilated),
    limit(
        "BatchNormalization LayerNormalization MaxPool",
        "TensorRT gives only its first output",
        has_further_outputs,
    ),
    limit("Attention", "TensorRT's Attention has no cache and one output", _keeps_a_cache),
    limit("DeformConv", "TensorRT needs equal padding at both ends", has_uneven_pads),
    limit("Dropout", "TensorRT needs training_mode to be a stored false", _may_be_training),
    limit(
        "Einsum",
        "TensorRT takes no capitals in the equation",
        lambda node: any(map(str.isupper, attribute_of(node, "equation"))),
    ),
    limit("EyeLike", "TensorRT needs a static shape", lambda node: not is_static(node.inputs[0])),
    limit(
        "GRU LSTM RNN",
        "TensorRT needs the same activations in both directions",
        _has_unlike_directions,
    ),
    limit(
        "Hardmax",
        "TensorRT needs its axis to have a static size",
        lambda node: size_at(node.inputs[0], node.attributes.get_int("axis", -1)) is None,
    ),
    limit("Mod", "TensorRT has no kernel for floats with fmod=0", _is_floored_remainder_of_floats),
    limit(_QDQ, "TensorRT takes only positive scales", _has_a_scale_that_is_not_positive),
    limit(_QDQ, "TensorRT takes only an even number of 4-bit values", _packs_an_odd_count),
    limit(
        f"{_REDUCTIONS} STFT",
        "TensorRT needs the inputs after its first to be stored in the file",
        lambda node: any(map(is_computed, node.inputs[1:])),
    ),
    limit(
        "Resize Upsample",
        "TensorRT interpolates only the last three axes linearly, or the last two cubically",
        _interpolates_too_many_axes,
    ),
    limit(
        "Resize",
        "TensorRT takes scales for some axes only if they are stored in the file",
        _scales_some_axes_at_run_time,
    ),
    limit(
        "Resize",
        "TensorRT takes tf_half_pixel_for_nn only with round_prefer_floor",
        _rounds_tensorflows_pixels_otherwise,
    ),
    limit(
        "STFT",
        "TensorRT takes only real signals",
        lambda node: rank_of(node.inputs[0]) == 3 and size_at(node.inputs[0], 2) != 1,
    ),
    limit(
        "Squeeze",
        "TensorRT needs its axes if the shape is dynamic",
        lambda node: not (input_at(node, 1) or node.attributes or is_static(node.inputs[0])),
    ),
    limit(
        "TopK",
        f"TensorRT takes a k of at most {_LARGEST_K}",
        lambda node: (integer_in(input_at(node, 1)) or attribute_of(node, "k") or 0) > _LARGEST_K,
    ),
)

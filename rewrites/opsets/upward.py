"""Every change since opset 7 after which an old node would be invalid or mean something else.

A step may write nodes, at the new opset, before the one that it adapts.
"""

import numpy as np

from opwright.graph import schemas
from opwright.graph.builder import Builder, Decline
from opwright.graph.removal import is_read
from opwright.rewrites.opsets import attention, either_way
from opwright.rewrites.opsets.form import Form, Steps

STEPS = Steps()
either_way.add_to(STEPS)


def _attributes_become_inputs(g: Builder, form: Form) -> None:
    for position, name in enumerate(schemas.FORMER_ATTRIBUTES[form.op_type][1], 1):
        if (value := form.attributes.pop(name, None)) is None:
            continue
        if isinstance(value, float):
            with np.errstate(over="ignore"):
                form.set_input(position, np.array(value).astype(g.dtype(form.inputs[0])))
        else:
            form.set_input(position, np.array(value, np.int64, ndmin=1))


for _op_type, (_since, _) in schemas.FORMER_ATTRIBUTES.items():
    STEPS.at(_since, _op_type)(_attributes_become_inputs)


@STEPS.at(9, "BatchNormalization")
def _spatial_only(g: Builder, form: Form) -> None:
    form.refuse("spatial", 0)
    form.attributes.pop("spatial", None)


@STEPS.at(9, "Upsample")
def _scales_become_an_input(g: Builder, form: Form) -> None:
    form.set_input(1, np.array(form.attributes.pop("scales"), np.float32))


@STEPS.at(10, "Upsample")
def _upsample_becomes_resize(g: Builder, form: Form) -> None:
    form.op_type = "Resize"
    if form.attributes.get("mode") == "bilinear":
        form.attributes["mode"] = "linear"


@STEPS.at(11, "Resize")
def _resize_states_its_rounding(g: Builder, form: Form) -> None:
    """Nearest used to round down along the axes that grow, and up along those that shrink."""
    x, scales = form.inputs
    no_region = np.zeros(0, np.float32)
    form.attributes["coordinate_transformation_mode"] = "asymmetric"
    if form.attributes.get("mode", "nearest") == "nearest":
        known = scales if isinstance(scales, np.ndarray) else g.constant(scales)
        if form.node.op_type != "Upsample" and (known is None or known.min() < 1):
            x = g.Resize(x, no_region, g.Min(scales, 1), nearest_mode="ceil", **form.attributes)
            scales = g.Max(scales, 1)
        form.attributes["nearest_mode"] = "floor"
    form.inputs = [x, no_region, scales]


@STEPS.at(11, "Scatter")
def _scatter_is_renamed(g: Builder, form: Form) -> None:
    form.op_type = "ScatterElements"


@STEPS.at(12, "Dropout")
def _ratio_becomes_an_input(g: Builder, form: Form) -> None:
    if "ratio" in form.attributes:
        form.set_input(1, np.array(form.attributes.pop("ratio"), np.float32))


@STEPS.at(13, "Resize")
def _empty_scales_are_left_out(g: Builder, form: Form) -> None:
    form.refuse("coordinate_transformation_mode", "tf_half_pixel_for_nn")
    if form.input(3) is not None:
        form.inputs[2] = None


@STEPS.at(13, "Softmax", "LogSoftmax", "Hardmax")
def _one_axis_instead_of_all_from_it_on(g: Builder, form: Form) -> None:
    x, axis = form.inputs[0], form.attributes.get("axis", 1)
    shape = g.shape(x)
    if axis == -1 or (shape is not None and all(size == 1 for size in shape[axis:][1:])):
        form.attributes["axis"] = axis
        return
    (rows,) = g.multi(form.op_type, 1, g.Flatten(x, axis=axis), axis=-1)
    form.become("Reshape", rows, g.Shape(x), **({"allowzero": 1} if g.opset >= 14 else {}))


@STEPS.at(16, "RoiAlign")
def _corners_are_not_shifted(g: Builder, form: Form) -> None:
    form.attributes["coordinate_transformation_mode"] = "output_half_pixel"


@STEPS.at(18, "Split")
def _split_states_its_count(g: Builder, form: Form) -> None:
    if form.input(1) is None:
        form.attributes["num_outputs"] = len(form.node.outputs)


@STEPS.at(20, "DFT")
def _axis_becomes_an_input(g: Builder, form: Form) -> None:
    form.set_input(2, np.array(form.attributes.pop("axis", 1), np.int64))


@STEPS.at(20, "GridSample")
def _modes_are_renamed(g: Builder, form: Form) -> None:
    if "mode" in form.attributes:
        form.attributes["mode"] = form.attributes["mode"].removeprefix("bi")


@STEPS.at(21, "GroupNormalization")
def _weights_are_per_channel(g: Builder, form: Form) -> None:
    x, *weights = form.inputs
    per_group = g.Div(g.size(x, 1), form.attributes["num_groups"])
    form.inputs[1:] = [g.Reshape(g.Expand(g.Unsqueeze(w, [1]), per_group), [-1]) for w in weights]


@STEPS.at(25, "Attention")
def _head_counts_only_with_three_axes(g: Builder, form: Form) -> None:
    if "q_num_heads" in form.attributes and g.rank(form.inputs[0]) == 4:
        del form.attributes["q_num_heads"]
        form.attributes.pop("kv_num_heads", None)


@STEPS.at(25, "Attention")
def _wholly_masked_rows_stay_zero(g: Builder, form: Form) -> None:
    if attention.loses_its_zeros(form.node, 24, g.opset):
        form.inputs[3] = attention.with_infinite_lowest(g, form.inputs[3])


@STEPS.at(29, "HammingWindow")
def _coefficients_are_stated(g: Builder, form: Form) -> None:
    form.attributes |= either_way.FORMER_HAMMING_COEFFICIENTS


@STEPS.at(10, "Dropout")
def _mask_becomes_bool(g: Builder, form: Form) -> None:
    if any(map(is_read, form.node.outputs[1:])):
        raise Decline("the type of its mask changes in opset 10")

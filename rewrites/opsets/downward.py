"""Steps to an older opset, for the changes that comparing two schemas would not reveal.

A step writes no nodes. What it declines is left to the lowering rules.
"""

import numpy as np
import onnx_ir as ir

from opwright.graph import schemas
from opwright.graph.builder import Builder, Decline
from opwright.graph.removal import is_read
from opwright.models import dtypes
from opwright.models.graphs import element_type
from opwright.rewrites.opsets import either_way, negatives
from opwright.rewrites.opsets.form import Form, Steps

STEPS = Steps()
either_way.add_to(STEPS)

_KEEP_A_LONE_ELEMENT = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")


def _inputs_become_attributes(g: Builder, form: Form) -> None:
    names = schemas.FORMER_ATTRIBUTES[form.op_type][1]
    is_wide_clip = form.op_type == "Clip" and element_type(form.inputs[0]) == dtypes.FLOAT64
    if is_wide_clip and (form.input(1) is None or form.input(2) is None):
        raise Decline("a bound that is left out would be the end of float32's range")
    if form.op_type == "Slice" and set(form.known(g, 4) or [1]) == {1}:
        del form.inputs[4:]
    if any(given is not None for given in form.inputs[1 + len(names) :]):
        raise Decline("it has an input that was added later")
    for position, name in enumerate(names, 1):
        value = form.known(g, position)
        if name in ("k", "min", "max", "value") and value is not None:
            value = np.asarray(value).item()
            if name != "k" and (value := float(value)) != float(np.float32(value)):
                raise Decline(f"its {name} does not fit a float32 attribute")
        elif value is not None:
            value = np.ravel(value).tolist()
        if value is not None and value != []:
            form.attributes[name] = value
    del form.inputs[1:]
    if form.attributes.pop("noop_with_empty_axes", 0) and "axes" not in form.attributes:
        if form.op_type not in _KEEP_A_LONE_ELEMENT:
            raise Decline("it reduces no axis")
        form.become("Identity", *form.inputs)


for _op_type, (_since, _) in schemas.FORMER_ATTRIBUTES.items():
    STEPS.at(_since, _op_type)(_inputs_become_attributes)


@STEPS.at(29, "Gemm")
def _matrices_only(g: Builder, form: Form) -> None:
    if g.rank(form.inputs[0]) != 2:
        raise Decline("its first input is not a matrix")
    if form.attributes.get("beta") == 0:
        del form.inputs[2:]


@STEPS.at(29, "HammingWindow")
def _fixed_coefficients(g: Builder, form: Form) -> None:
    for name, value in either_way.FORMER_HAMMING_COEFFICIENTS.items():
        if form.attributes.pop(name, None) != value:
            raise Decline("it had other coefficients before opset 29")


@STEPS.at(29, "MeanVarianceNormalization")
def _no_epsilon(g: Builder, form: Form) -> None:
    raise Decline("it took the variance in another way before opset 29")


@STEPS.at(29, "ScatterElements", "ScatterND")
def _no_mean(g: Builder, form: Form) -> None:
    form.refuse("reduction", "mean")


@STEPS.at(28, "BitShift")
def _shifts_within_the_type(g: Builder, form: Form) -> None:
    if np.max(form.known(g, 1), initial=0) >= 8 * g.dtype(form.inputs[0]).itemsize:
        raise Decline("it shifts every bit out")


@STEPS.at(28, "Mod")
def _floats_need_fmod(g: Builder, form: Form) -> None:
    if not form.attributes.get("fmod") and dtypes.is_float(g.dtype(form.inputs[0])):
        raise Decline("it takes a floored remainder of floats")


@STEPS.at(24, "Attention")
def _mask_covers_every_key(g: Builder, form: Form) -> None:
    if (mask := form.input(3)) is None:
        return
    past = 0 if form.input(4) is None else g.dim(form.inputs[4], 2)
    new = g.dim(form.inputs[1], -2)
    total = past + new if isinstance(past, int) and isinstance(new, int) else None
    if g.dim(mask, -1) is None or g.dim(mask, -1) != (new if past == 0 else total):
        raise Decline("its mask may be shorter than its keys")


@STEPS.at(24, "Cast", "CastLike")
def _round_mode_is_for_a_newer_type(g: Builder, form: Form) -> None:
    form.attributes.pop("round_mode", None)


@STEPS.at(23, "DequantizeLinear")
def _result_has_the_type_of_the_scale(g: Builder, form: Form) -> None:
    if form.attributes.get("output_dtype") == form.inputs[1].dtype:
        del form.attributes["output_dtype"]


@STEPS.at(21, "QuantizeLinear")
def _zero_point_gives_the_type(g: Builder, form: Form) -> None:
    if form.attributes.pop("output_dtype", 0) and form.input(2) is None:
        shape = g.shape(form.inputs[1])
        if shape is None or not all(isinstance(size, int) for size in shape):
            raise Decline("the shape of its scale is unknown")
        form.set_input(2, np.zeros(np.array(shape, int), g.dtype(form.node.outputs[0])))


@STEPS.at(20, "DFT")
def _axis_becomes_an_attribute(g: Builder, form: Form) -> None:
    axis = -2 if form.input(2) is None else form.known(g, 2)
    form.attributes["axis"] = axis % g.rank(form.inputs[0])
    del form.inputs[2:]


@STEPS.at(20, "GridSample")
def _images_only(g: Builder, form: Form) -> None:
    if g.rank(form.inputs[0]) != 4:
        raise Decline("its input is not an image")
    if form.attributes.get("mode") in ("linear", "cubic"):
        form.attributes["mode"] = f"bi{form.attributes['mode']}"


@STEPS.at(19, "AveragePool")
@STEPS.at(18, "LpPool")
@STEPS.at(10, "MaxPool")
def _no_dilations(g: Builder, form: Form) -> None:
    if set(form.attributes.get("dilations", ())) == {1}:
        del form.attributes["dilations"]


@STEPS.at(19, "Cast", "CastLike", "QuantizeLinear")
def _saturate_is_for_newer_types(g: Builder, form: Form) -> None:
    form.attributes.pop("saturate", None)


@STEPS.at(19, "Pad", "Resize")
def _fewer_modes(g: Builder, form: Form) -> None:
    form.refuse("mode", "wrap")
    form.refuse("coordinate_transformation_mode", "half_pixel_symmetric")


@STEPS.at(18, "ScatterElements", "ScatterND")
def _no_max_or_min(g: Builder, form: Form) -> None:
    form.refuse("reduction", "max", "min")


@STEPS.at(18, "Split")
def _equal_pieces_only(g: Builder, form: Form) -> None:
    if count := form.attributes.pop("num_outputs", None):
        size = g.dim(form.inputs[0], form.attributes.get("axis", 0))
        if not isinstance(size, int) or size % count:
            raise Decline("its last piece may be smaller than the others")


@STEPS.at(16, "RoiAlign")
def _corners_are_not_shifted(g: Builder, form: Form) -> None:
    if form.attributes.pop("coordinate_transformation_mode", None) != "output_half_pixel":
        raise Decline("it shifts its regions by half a pixel")


@STEPS.at(14, "Reshape")
def _zero_copies_a_size(g: Builder, form: Form) -> None:
    sizes = g.constant(form.inputs[1])
    if sizes is not None and (sizes.all() or -1 in sizes):
        form.attributes.pop("allowzero", None)


@STEPS.at(13, "QuantizeLinear", "DequantizeLinear")
def _one_scale(g: Builder, form: Form) -> None:
    if g.shape(form.inputs[1]) not in ((), (1,)):
        raise Decline("it has more than one scale")
    form.attributes.pop("axis", None)


@STEPS.at(13, "Resize")
def _absent_inputs_are_empty(g: Builder, form: Form) -> None:
    for position in (1, 2):
        if form.input(position) is None:
            form.set_input(position, np.zeros(0, np.float32))


@STEPS.at(13, "Softmax", "LogSoftmax", "Hardmax")
def _last_axis_only(g: Builder, form: Form) -> None:
    axis = form.attributes.setdefault("axis", -1)
    if axis != -1 and axis != g.rank(form.inputs[0]) - 1:
        raise Decline("its axis is not the last")


@STEPS.at(12, "Constant")
def _tensors_only(g: Builder, form: Form) -> None:
    if "value" not in form.attributes and "sparse_value" not in form.attributes:
        form.attributes = {"value": ir.convenience.get_const_tensor(form.node.outputs[0])}


@STEPS.at(12, "Dropout")
def _no_training(g: Builder, form: Form) -> None:
    if form.known(g, 2):
        raise Decline("it is in training mode")
    if any(map(is_read, form.node.outputs[1:])):
        raise Decline("its mask has no defined value there")
    form.become("Dropout", form.inputs[0])


# Negative indices need new nodes, so `moving.remove_negatives` sees to them afterwards.
STEPS.at(negatives.FIRST_OPSET, *negatives.OPS)(negatives.count_axes_from_the_front)


@STEPS.at(11, "If")
def _branches_give_one_shape(g: Builder, form: Form) -> None:
    branches = (form.attributes[name].outputs for name in ("then_branch", "else_branch"))
    for values in zip(*branches, strict=True):
        left, right = map(g.shape, values)
        if left is None or right is None:
            continue
        sizes = [pair for pair in zip(left, right, strict=False) if set(map(type, pair)) == {int}]
        if len(left) != len(right) or any(one != other for one, other in sizes):
            raise Decline("its branches give different shapes")


@STEPS.at(11, "Gemm")
def _bias_is_required(g: Builder, form: Form) -> None:
    if form.input(2) is None:
        form.set_input(2, np.zeros(1, g.dtype(form.inputs[0])))


@STEPS.at(11, "Resize")
def _asymmetric_scaling_only(g: Builder, form: Form) -> None:
    get = form.attributes.get
    mode = get("mode", "nearest")
    is_the_same = get("coordinate_transformation_mode") == "asymmetric" and mode != "cubic"
    if mode == "nearest":
        is_the_same &= get("nearest_mode") == "floor" and min(form.known(g, 2), default=0) >= 1
    if not is_the_same or form.input(3) is not None:
        raise Decline("it samples in a way that came with opset 11")
    form.become("Resize", form.inputs[0], form.inputs[2], mode=mode)


@STEPS.at(11, "ScatterElements")
def _scatter_is_renamed(g: Builder, form: Form) -> None:
    form.op_type = "Scatter"


@STEPS.at(10, "Resize")
def _enlarging_only(g: Builder, form: Form) -> None:
    if min(form.known(g, 1)) < 1:
        raise Decline("it shrinks its input")
    form.op_type = "Upsample"


@STEPS.at(9, "Upsample")
def _scales_become_an_attribute(g: Builder, form: Form) -> None:
    form.attributes["scales"] = form.known(g, 1)
    del form.inputs[1:]


@STEPS.at(8, "Max", "Mean", "Min", "Sum")
def _no_broadcasting(g: Builder, form: Form) -> None:
    shape, *others = map(g.shape, set(form.inputs))
    if others and (shape is None or None in shape or set(others) != {shape}):
        raise Decline("it may broadcast its inputs")

"""Negative axes and indices, which ONNX allows only from opset 11 on."""

import numpy as np

from opwright.graph import schemas
from opwright.graph.builder import Builder, Decline, Value
from opwright.models import dtypes
from opwright.rewrites.opsets.form import Form

FIRST_OPSET = 11

_WITH_AXES = """ArgMax ArgMin Compress Concat Flatten Gather Hardmax LogSoftmax OneHot Scatter
    ScatterElements Slice Softmax Split Squeeze TopK Unsqueeze"""
OPS = (
    *_WITH_AXES.split(),
    *(name for name in schemas.FORMER_ATTRIBUTES if name.startswith("Reduce")),
    "Scan",
)
_LAST_AXIS_BY_DEFAULT = ("OneHot", "TopK")
_LARGEST_INSPECTED = 2**24


def count_axes_from_the_front(g: Builder, form: Form) -> None:
    """Writes no nodes."""
    if form.op_type == "Scan":
        _scanned_axes(g, form)
    elif form.op_type == "Slice" and min(axes := form.known(g, 3) or [0]) < 0:
        form.inputs[3] = np.array(axes, g.dtype(form.inputs[1])) % g.rank(form.inputs[0])
    elif form.op_type in _LAST_AXIS_BY_DEFAULT and form.attributes.get("axis") == -1:
        return
    for name in form.attributes.keys() & {"axis", "axes"}:
        axes = np.array(form.attributes[name])
        if (axes < 0).any():
            added = axes.size if form.op_type in ("OneHot", "Unsqueeze") else 0
            rank = g.rank(form.inputs[0]) + added
            form.attributes[name] = np.where(axes < 0, axes + rank, axes).tolist()


def _scanned_axes(g: Builder, form: Form) -> None:
    states = len(form.inputs) - form.attributes["num_scan_inputs"]
    for name, values in (("scan_input_axes", form.inputs), ("scan_output_axes", form.node.outputs)):
        if min(axes := form.attributes.get(name, ()), default=0) < 0:
            pairs = zip(axes, values[states:], strict=False)
            form.attributes[name] = [axis + g.rank(x) if axis < 0 else axis for axis, x in pairs]


def count_indices_from_the_front(g: Builder, form: Form) -> None:
    """Writes nodes unless the indices are constant. The axis must not be negative."""
    if form.op_type not in ("Gather", "OneHot", "Scatter"):
        return
    position = 0 if form.op_type == "OneHot" else 1
    known = g.constant(form.inputs[position], _LARGEST_INSPECTED)
    if known is not None and not (known < 0).any():
        return
    if form.op_type == "OneHot":
        size = g.cast(form.inputs[1], dtypes.INT64)
    else:
        size = g.size(form.inputs[0], form.attributes.get("axis", 0))
    if g.shape(size) is None:
        raise Decline("the shape of its depth is unknown")
    size = g.Squeeze(size, [0]) if g.shape(size) else size
    indices = g.cast(form.inputs[position], dtypes.INT64)
    # An index that is out of range must stay so, on runtimes that wrap negative ones anyway.
    wraps = g.And(_is_negative(g, indices), g.Not(_is_negative(g, g.Add(indices, size))))
    form.inputs[position] = g.Add(indices, g.Mul(g.cast(wraps, dtypes.INT64), size))


def _is_negative(g: Builder, integers: Value) -> Value:
    """Less takes integers only from opset 9 on."""
    return g.Less(integers if g.opset >= 9 else g.cast(integers, dtypes.FLOAT32), 0)

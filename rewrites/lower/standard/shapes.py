"""Newer forms of the ops that cut and arrange tensors, in their older forms."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.ops.shapes import END
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import count_to, optional_inputs


@rule(Stage.LOWER, "Split")
def split_as_slices(g: Site, node: ir.Node) -> Replacement:
    """Write a Split by count, or by sizes known only at run time, with Slice."""
    (x,) = operands(node, 1)
    (sizes,) = optional_inputs(node, 1, 2)
    axis, count = node.attributes.get_int("axis", 0), len(node.outputs)
    if "num_outputs" in node.attributes:
        size = g.Div(g.Add(g.size(x, axis), count - 1), count)
        ends = [g.Mul(size, index + 1) for index in range(count)]
    elif sizes is not None and g.constant(sizes) is None:
        ends = [g.Gather(sizes, [0])]
        for index in range(1, count):
            ends.append(g.Add(ends[-1], g.Gather(sizes, [index])))
    else:
        return None
    return [g.Slice(x, start, end, [axis]) for start, end in zip([[0], *ends], ends, strict=False)]


@rule(Stage.LOWER, "Shape")
def shape_then_slice(g: Site, node: ir.Node) -> Replacement:
    """Write a Shape of some axes as a Slice of the whole shape."""
    get = attribute_values(node).get
    if not node.attributes:
        return None
    return g.Slice(g.Shape(*operands(node, 1)), [get("start", 0)], [get("end", END)], [0])


@rule(Stage.LOWER, "Reshape")
def reshape_without_allowzero(g: Site, node: ir.Node) -> Replacement:
    """Write a Reshape in which 0 means empty as one in which 0 copies a size."""
    x, shape = operands(node, 2)
    if not node.attributes.get_int("allowzero", 0):
        return None
    if (sizes := g.constant(shape)) is not None and not sizes.all():
        return g.const(np.zeros(sizes, g.dtype(x)))
    if not isinstance(rank := g.dim(shape, 0), int):
        raise Decline("the rank of its result is unknown")
    # Without allowzero a 0 copies the input's size, so first make that size 0 too.
    row = g.Reshape(x, [*[1] * (rank - 1), -1])
    return g.Reshape(g.Expand(row, g.cast(g.cast(shape, dtypes.BOOL), dtypes.INT64)), shape)


@rule(Stage.LOWER, "Softmax", "LogSoftmax", "Hardmax")
def softmax_on_last_axis(g: Site, node: ir.Node) -> Replacement:
    """Move the axis of a softmax to the end, where every opset agrees on its meaning."""
    (x,) = operands(node, 1)
    axis = node.attributes.get_int("axis", -1)
    if g.opset < 13 or axis == -1 or axis == g.rank(x) - 1:
        return None
    swap = list(range(g.rank(x)))
    swap[axis], swap[-1] = swap[-1], swap[axis]
    (result,) = g.multi(node.op_type, 1, g.Transpose(x, perm=swap), axis=-1)
    return g.Transpose(result, perm=swap)


@rule(Stage.LOWER, "Pad")
def pad_every_axis(g: Site, node: ir.Node) -> Replacement:
    """Write a Pad of some axes as one that names the padding of each."""
    fill, axes = optional_inputs(node, 2, 4)
    if axes is None:
        return None
    x, pads = operands(node, 2)
    pads = _for_every_axis(g, pads, g.known(axes), g.const([0, 0] * g.rank(x)), g.rank(x))
    return g.Pad(x, pads, fill, **attribute_values(node))


@rule(Stage.LOWER, "Resize")
def resize_every_axis(g: Site, node: ir.Node) -> Replacement:
    """Write a Resize of some axes as one that names the scale or size of each."""
    (x,) = operands(node, 1)
    _, scales, sizes = optional_inputs(node, 1, 4)
    attributes = attribute_values(node)
    if (axes := attributes.pop("axes", None)) is None:
        return None
    if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Decline("it keeps the aspect ratio")
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise Decline("it crops")
    rank = g.rank(x)
    if sizes is not None:
        sizes = _for_every_axis(g, sizes, axes, g.Shape(x), rank)
        return g.Resize(x, None, None, sizes, **attributes)
    if scales is None:
        raise Decline("it has neither scales nor sizes")
    scales = _for_every_axis(g, scales, axes, g.const([1.0] * rank), rank)
    return g.Resize(x, None, scales, **attributes)


def _for_every_axis(g: Site, given: Value, axes: Sequence[int], others: Value, rank: int) -> Value:
    """`others`, which has rows of `rank` numbers, with those of `axes` taken from `given`."""
    count = g.dim(others, 0)
    assert isinstance(count, int)
    sources = np.arange(count).reshape(-1, rank)
    sources[:, list(axes)] = count + np.arange(len(sources) * len(axes)).reshape(len(sources), -1)
    return g.Gather(g.Concat(others, given, axis=0), sources.reshape(-1))


@rule(Stage.LOWER, "Trilu")
def trilu_as_where(g: Site, node: ir.Node) -> Replacement:
    """Write Trilu as a Where on the positions of its elements."""
    (x,) = operands(node, 1)
    (shift,) = optional_inputs(node, 1, 2)
    diagonal = g.Unsqueeze(count_to(g, g.size(x, -2)), [1])
    if shift is not None:
        diagonal = g.Add(diagonal, shift)
    is_cleared = g.Less if node.attributes.get_int("upper", 1) else g.Greater
    zero = "" if g.dtype(x) == dtypes.STRING else 0
    return g.Where(is_cleared(count_to(g, g.size(x, -1)), diagonal), zero, x)

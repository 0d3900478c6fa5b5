"""Ops whose sizes are computed, for a target that must know a result's sizes when it loads.

Range takes a length from the data, and Gather hands that length on.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.formulas import (
    has_sizes_from_data,
    is_never_negative,
    merges_formulas,
    origin_of,
    size_operands,
)
from opwright.graph.matching import operands
from opwright.graph.sizes import Size, lengthened, product, size_of, size_vector
from opwright.models import dtypes
from opwright.models.graphs import required_inputs, to_array
from opwright.ops.shapes import Dim
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import count_to, if_it_runs, is_asked_for, optional_inputs

_GATHERING = ("Range", "Gather")
_USUAL_END = 2**31 - 1


@rule(Stage.LOWER, "ConstantOfShape", "Expand")
def restate_shape(g: Site, node: ir.Node) -> Replacement:
    """Take a computed shape straight from the axes whose sizes it is known to repeat."""
    if not has_sizes_from_data(node, g.facts) or (shape := g.shape(node.outputs[0])) is None:
        return None
    sizes = [size for dim in shape if (size := _size_called(g, node, dim)) is not None]
    if len(sizes) < len(shape):
        return None
    inputs = [*node.inputs[:-1], size_vector(g, sizes)]
    (result,) = g.emit("", node.op_type, inputs, list(node.attributes.values()), 1)
    return if_it_runs(g, result, node.op_type)


@rule(Stage.LOWER, "Reshape")
def restate_reshape(g: Site, node: ir.Node) -> Replacement:
    """Give Reshape a shape that plainly holds as many elements as its input."""
    x, shape = operands(node, 2)
    origin, dims = origin_of(x, g.facts), g.shape(node.outputs[0])
    if dims is None or (is_constant(x, g.facts) and is_constant(shape, g.facts)):
        return None
    sizes = [_size_called(g, node, dim) for dim in dims]
    if not has_sizes_from_data(node, g.facts) and (given := g.facts.elements_of(shape)):
        for axis, each in enumerate(given):
            if sizes[axis] is None and not isinstance(each, int):
                sizes[axis] = _element(g, shape, axis)
    known = [size for size in sizes if size is not None]
    if len(known) == len(sizes) - 1 and 0 not in known:
        has_numbers = all(isinstance(size, int) for size in known)
        rest = -1 if has_numbers else _size_left_over(g, x, dims, sizes.index(None))
        if rest is None and origin.is_opaque:
            return None
        known.insert(sizes.index(None), -1 if rest is None else rest)
    if len(known) < len(sizes):
        return None
    if (origin.is_opaque or merges_formulas(node, g.facts)) and -1 not in known:
        x = g.Gather(g.Reshape(x, [-1]), count_to(g, size_vector(g, [product(g, known)])))
    attributes = list(node.attributes.values()) if 0 in known else []
    (result,) = g.emit("", "Reshape", [x, size_vector(g, known)], attributes, 1)
    return if_it_runs(g, result, "Reshape", *_GATHERING)


def _size_left_over(g: Site, x: Value, dims: Sequence[Dim], axis: int) -> Size | None:
    """What a -1 on this axis of the new shape stands for, if the other dynamic sizes cancel."""
    left, divisor = dict(enumerate(g.shape(x) or ())), 1
    for dim in (*dims[:axis], *dims[axis + 1 :]):
        if (place := next((at for at in left if dim and left[at] == dim), None)) is not None:
            del left[place]
        elif isinstance(dim, int):
            divisor *= dim
        else:
            return None
    fixed = math.prod(dim for dim in left.values() if isinstance(dim, int))
    if fixed % divisor or origin_of(x, g.facts).is_sized_by_data:
        return None
    varying = (g.size(x, at) for at, dim in left.items() if not isinstance(dim, int))
    return product(g, [fixed // divisor, *varying])


def _size_called(g: Site, node: ir.Node, dim: Dim) -> Size | None:
    if not isinstance(dim, str):
        return dim
    for value in (*node.inputs[:-1], *required_inputs(g.facts.model.graph)):
        shape = (value and g.shape(value)) or ()
        if value and dim in shape and not origin_of(value, g.facts).is_sized_by_data:
            return g.size(value, shape.index(dim))
    return None


@rule(Stage.LOWER, "ConstantOfShape", "Expand", order=Order.LATE)
def expand_as_gather(g: Site, node: ir.Node) -> Replacement:
    """Write an Expand or a ConstantOfShape of a computed shape with Range and Gather."""
    if not _has_computed_sizes(g, node):
        return None
    *data, shape = operands(node, len(node.inputs))
    fill = node.attributes.get_tensor("value")
    x = data[0] if data else g.const(to_array(fill) if fill else np.float32(0))
    x = x if data else g.scalar(x)
    wanted = _elements(g, shape)
    x = g.with_rank(x, len(wanted))
    for axis, size in enumerate(wanted, g.rank(x) - len(wanted)):
        own, result = size_of(g, x, axis), g.dim(node.outputs[0], axis)
        if (isinstance(own, int) and own != 1) or _is_number(g, size, 1):
            continue
        if isinstance(own, int):
            length, last = g.const([result]) if isinstance(result, int) else size, g.const([0])
        else:
            length, last = g.Where(g.Equal(size, 1), own, size), g.Sub(own, 1)
        x = g.Gather(x, g.Min(count_to(g, length), last), axis=axis)
    return if_it_runs(g, x, *_GATHERING)


@rule(Stage.LOWER, "Tile", order=Order.LATE)
def tile_as_gather(g: Site, node: ir.Node) -> Replacement:
    """Write a Tile with computed repeats with Range and Gather."""
    if not _has_computed_sizes(g, node):
        return None
    x, repeats = operands(node, 2)
    for axis, count in enumerate(_elements(g, repeats)):
        if not _is_number(g, count, 1):
            own = g.size(x, axis)
            x = g.Gather(x, g.Mod(count_to(g, g.Mul(own, count)), g.Max(own, 1)), axis=axis)
    return if_it_runs(g, x, *_GATHERING)


@rule(Stage.LOWER, "Reshape", order=Order.LATE)
def reshape_as_gather(g: Site, node: ir.Node) -> Replacement:
    """Write a Reshape to a computed shape as a Gather from the flattened tensor."""
    x, shape = operands(node, 2)
    if not (_has_computed_sizes(g, node) or origin_of(x, g.facts).is_opaque):
        return None
    sizes = _elements(g, shape)
    if not node.attributes.get_int("allowzero", 0):
        for axis, size in enumerate(sizes[: g.rank(x)]):
            sizes[axis] = g.Where(g.Equal(size, 0), g.size(x, axis), size)
    flat = g.Reshape(x, [-1])
    rest = g.Div(g.size(flat, 0), g.Max(g.Abs(functools.reduce(g.Mul, sizes, g.const([1]))), 1))
    places = g.const(0)
    for axis, size in enumerate(sizes):
        known = g.dim(node.outputs[0], axis)
        size = g.const([known]) if isinstance(known, int) else g.Where(g.Less(size, 0), rest, size)
        starts = g.Unsqueeze(places, [axis])
        places = g.Add(g.Mul(starts, size), count_to(g, size)) if axis else count_to(g, size)
    return if_it_runs(g, g.Gather(flat, places), *_GATHERING)


@rule(Stage.LOWER, "Pad", order=Order.LAST)
def pad_by_computed_amounts(g: Site, node: ir.Node) -> Replacement:
    """Write a Pad by computed or negative amounts with Range and Gather."""
    if len(node.inputs) < 2:
        return None
    x, pads = operands(node, 2)
    (fill,) = optional_inputs(node, 2, 3)
    mode, amounts = node.attributes.get_string("mode", "constant"), _elements(g, pads)
    for axis, (before, after) in enumerate(zip(amounts, amounts[g.rank(x) :], strict=False)):
        if _is_number(g, before, 0) and _is_number(g, after, 0):
            continue
        own = g.size(x, axis)
        places = g.Sub(count_to(g, g.Add(own, g.Add(before, after))), before)
        if mode == "constant":
            x = lengthened(g, x, axis, 1, 0 if fill is None else g.scalar(fill))
            places = g.Where(g.Less(places, 0), own, g.Min(places, own))
        elif mode == "edge":
            places = g.Min(g.Max(places, 0), g.Sub(own, 1))
        elif mode == "wrap":
            if not is_never_negative(pads):
                raise Decline("it may crop before it wraps")
            places = g.Mod(places, own)
        else:
            period = g.Max(g.Mul(g.Sub(own, 1), 2), 1)
            places = g.Mod(g.Abs(places), period)
            places = g.Min(places, g.Sub(period, places))
        x = g.Gather(x, places, axis=axis)
    return if_it_runs(g, x, *_GATHERING)


@rule(Stage.LOWER, "Slice")
def clamp_slice(g: Site, node: ir.Node) -> Replacement:
    """Bring the bounds of a Slice inside its axis, for a target that does not."""
    if not is_asked_for(g, node, "clamp-slice"):
        return None
    (x,) = operands(node, 1)
    for axis, start, stop, _ in _cuts(g, node):
        size = g.size(x, axis)
        first, last = (_clamped(g, each, size, 0, size) for each in (start, stop))
        # The target knows clamped bounds by the Min that each ends in.
        if _is_number(g, first, 0):
            x = g.Slice(x, first, g.Min(last, size), [axis])
        else:
            x = g.Slice(x, g.Min(first, last), last, [axis])
    return x


@rule(Stage.LOWER, "Slice", order=Order.LATE)
def slice_as_gather(g: Site, node: ir.Node) -> Replacement:
    """Write a Slice with Range and Gather."""
    (x,) = operands(node, 1)
    for axis, start, stop, step in _cuts(g, node):
        first, count = _first_and_count(g, g.size(x, axis), start, stop, step)
        places = count_to(g, count)
        x = g.Gather(x, g.Add(places if step == 1 else g.Mul(places, step), first), axis=axis)
    return if_it_runs(g, x, *_GATHERING)


def _cuts(g: Site, node: ir.Node) -> list[tuple[int, Value, Value, int]]:
    """The axis, start, stop and step of each cut that a Slice makes."""
    g.require_opset(11)
    starts, stops = (_elements(g, each) for each in operands(node, 3)[1:])
    axes, steps = optional_inputs(node, 3, 5)
    return list(
        zip(
            range(len(starts)) if axes is None else g.known(axes),
            starts,
            stops,
            [1] * len(starts) if steps is None else g.known(steps),
            strict=True,
        )
    )


def _first_and_count(g: Site, size: Value, start: Value, stop: Value, step: int) -> Sequence[Value]:
    """Without a comparison, so that bounds which are formulas of the sizes stay so."""
    if step > 0:
        first, last = (_clamped(g, each, size, 0, size) for each in (start, stop))
    else:
        top = g.Sub(size, 1)
        first, last = _clamped(g, start, size, 0, top), _clamped(g, stop, size, -1, top)
    if not (step > 0 and _is_number(g, first, 0)):
        span = g.Sub(last, first) if step > 0 else g.Sub(first, last)
        is_to_the_end = last is size or (step < 0 and _is_number(g, last, -1))
        last = span if is_to_the_end else g.Max(span, 0)
    stride = min(abs(step), _USUAL_END)
    return first, last if stride == 1 else g.Div(g.Add(last, stride - 1), stride)


def _clamped(g: Site, bound: Value, size: Value, lowest: int, highest: Value) -> Value:
    if (known := g.constant(bound)) is not None:
        number = known.item()
        if number >= _USUAL_END or (number == -1 and highest is not size):
            return highest
        if number <= -_USUAL_END or number == 0:
            return g.const([max(number, lowest)])
        return g.Min(bound, highest) if number > 0 else g.Max(g.Add(size, bound), lowest)
    if not is_never_negative(bound):
        is_negative = g.Neg(g.Max(g.Min(bound, 0), -1))
        bound = g.Max(g.Add(bound, g.Mul(size, is_negative)), lowest)
    return g.Min(bound, highest)


def _elements(g: Site, vector: Value) -> list[Value]:
    """Each as a vector of one int64."""
    if not isinstance(count := g.dim(vector, 0), int):
        raise Decline(f"the length of {vector.name!r} is unknown")
    followed: Sequence[object] = g.facts.elements_of(vector) or [None] * count
    vector = g.cast(vector, dtypes.INT64)
    return [
        g.const([known]) if isinstance(known, int) else _element(g, vector, place)
        for place, known in enumerate(followed)
    ]


def _element(g: Site, vector: Value, place: int) -> Value:
    return vector if g.dim(vector, 0) == 1 else g.Gather(vector, [place])


def _is_number(g: Site, value: Value, number: int) -> bool:
    return (known := g.constant(value)) is not None and known.item() == number


def _has_computed_sizes(g: Site, node: ir.Node) -> bool:
    return not all(is_constant(each, g.facts) for each in size_operands(node))

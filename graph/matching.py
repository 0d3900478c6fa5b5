"""Looking backwards from a node, for rules."""

import itertools

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.facts import constant_of, shape_of
from opwright.graph.inference import constant_integers
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name


def operands(node: ir.Node, count: int) -> list[Value]:
    """The first `count` inputs, which must all be there."""
    present = [value for value in node.inputs[:count] if value is not None]
    if len(present) < count:
        raise Decline(f"it needs {count} inputs")
    return present


def made_by(value: Value | None, *ops: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of `ops`."""
    producer = None if value is None else value.producer()
    return producer if producer is not None and op_name(producer) in ops else None


def same_integer(value: Value | None) -> Value | None:
    """What a single integer was made from, before nodes that only changed its rank."""
    while node := made_by(value, "Unsqueeze", "Squeeze", "Reshape", "Identity"):
        value = node.inputs[0]
    return value


def integer_in(value: Value | None) -> int | None:
    """The number in a constant of one integer."""
    known = constant_of(value, 1)
    return known.item() if known is not None and known.size and known.dtype.kind in "iu" else None


def pieces_of(node: ir.Node) -> tuple[int, list[range]] | None:
    """The axis that a Slice or a Split cuts, and the places that each output takes, if known."""
    shape = shape_of(operands(node, 1)[0]) or ()
    if node.op_type == "Split":
        axes = [node.attributes.get_int("axis", 0)]
    else:
        axes = constant_integers(node, 3, "axes", [0]) or []
    if len(axes) != 1 or not -len(shape) <= axes[0] < len(shape):
        return None
    axis = axes[0] % len(shape)
    if not isinstance(size := shape[axis], int):
        return None
    if node.op_type == "Split":
        sizes = [shape[axis] if (shape := shape_of(each) or ()) else None for each in node.outputs]
        known = [each for each in sizes if isinstance(each, int)]
        bounds = itertools.pairwise(itertools.accumulate(known, initial=0))
        return (axis, list(itertools.starmap(range, bounds))) if known == sizes else None
    starts, ends = constant_integers(node, 1, "starts"), constant_integers(node, 2, "ends")
    steps = constant_integers(node, 4, "steps", [1])
    if not (starts and ends and steps) or len(starts) != 1 or steps[0] < 1:
        return None
    return axis, [range(size)[starts[0] : ends[0] : steps[0]]]


def bare_mask(mask: Value) -> tuple[Value, bool]:
    """A mask without the Not and no-op Cast nodes on top of it, and whether they inverted it."""
    is_inverted = False
    while (node := made_by(mask, "Not", "Cast", "Identity")) is not None:
        (source,) = operands(node, 1)
        if element_type(source) != dtypes.BOOL:
            break
        mask, is_inverted = source, is_inverted != (node.op_type == "Not")
    return mask, is_inverted


def is_size_of(value: Value, tensor: Value, axis: int) -> bool:
    """Whether a single integer is always the size of this axis."""
    shape = shape_of(tensor) or ()
    if (number := integer_in(value)) is not None:
        return -len(shape) <= axis < len(shape) and shape[axis] == number
    gather = made_by(same_integer(value), "Gather")
    source = gather and made_by(gather.inputs[0], "Shape")
    if gather is None or source is None or source.attributes or source.inputs[0] is not tensor:
        return False
    return integer_in(gather.inputs[1]) in (axis, axis - len(shape), axis + len(shape))


def same_grid(first: ir.Node, second: ir.Node) -> bool:
    """Whether two QDQ nodes have the same scale and zero point."""

    def are_same(left: Value | None, right: Value | None) -> bool:
        if left is right or left is None or right is None:
            return left is right
        one, other = left.const_value, right.const_value
        return one is not None and other is not None and np.array_equal(one.numpy(), other.numpy())

    return all(map(are_same, (*first.inputs, None)[1:3], (*second.inputs, None)[1:3]))


def unquantized(value: Value | None) -> Value | None:
    """The int32 tensor behind `value`, if a QuantizeLinear only narrows its type."""
    quantize = made_by(value, "QuantizeLinear")
    cast = quantize and made_by(quantize.inputs[0], "Cast")
    if quantize is None or cast is None or element_type(cast.inputs[0]) != dtypes.INT32:
        return None
    scale, zero = (constant_of(each, 1) for each in (*quantize.inputs, None)[1:3])
    return cast.inputs[0] if scale == 1 and zero == 0 else None

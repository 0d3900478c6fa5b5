"""Ops that only move values, in terms of more common ones."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.ops.shapes import END
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule

_MOST_SLICES = 16


@rule(Stage.LOWER, "Pad")
def pad_as_gather(g: Site, node: ir.Node) -> Replacement:
    """Write a Pad that reflects, wraps or repeats the edge with Gather and Concat."""
    mode = node.attributes.get_string("mode", "constant")
    if mode not in ("edge", "reflect", "wrap"):
        return None
    (x,) = operands(node, 1)
    pads = node.attributes.get_ints("pads") or g.known(operands(node, 2)[1])
    if min(pads, default=0) < 0:
        raise Decline("it also crops its input")
    given_axes = (*node.inputs, None, None, None)[3]
    axes = range(len(pads) // 2) if given_axes is None else g.known(given_axes)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        head, tail = _margins(mode, before, after, g.dim(x, axis))
        pieces = [
            *([g.Gather(x, head, axis=axis)] if before else []),
            x,
            *([g.Gather(x, tail, axis=axis)] if after else []),
        ]
        x = g.Concat(*pieces, axis=axis) if before or after else x
    return x


def _margins(mode: str, before: int, after: int, size: object) -> tuple[list[int], list[int]]:
    """The indices that fill the padding. Gather fails on a dynamic axis that is too short."""
    if isinstance(size, int) and size:
        positions = np.pad(np.arange(size), (before, after), mode).tolist()  # type: ignore[call-overload]
        return positions[:before], positions[before + size :]
    if mode == "edge":
        return [0] * before, [-1] * after
    if mode == "wrap":
        return list(range(-before, 0)), list(range(after))
    return list(range(before, 0, -1)), list(range(-2, -2 - after, -1))


@rule(Stage.LOWER, "Gather", order=Order.LATE)
def gather_as_slices(g: Site, node: ir.Node) -> Replacement:
    """Write a Gather of a few constant positions with Slice."""
    x, indices = operands(node, 2)
    positions = g.constant(indices, _MOST_SLICES)
    if positions is None or positions.ndim > 1 or not positions.size:
        return None
    axis = node.attributes.get_int("axis", 0)

    def item(position: int) -> Value:
        # Slice takes any position, but Squeeze then fails as Gather would have.
        piece = g.Slice(x, [position], [position + 1 or END], [axis])
        return g.Squeeze(piece, [axis])

    if positions.ndim == 0:
        return item(positions.item())
    return g.Concat(*(g.Unsqueeze(item(each), [axis]) for each in positions.tolist()), axis=axis)


@rule(Stage.LOWER, "Flatten", "Size", order=Order.LATE)
def flatten_as_reshape(g: Site, node: ir.Node) -> Replacement:
    """Write Flatten or Size with the product of the input's sizes."""
    (x,) = operands(node, 1)

    def product(axes: range) -> Value:
        result = g.const([1])
        for axis in axes:
            result = g.Mul(result, g.size(x, axis))
        return result

    axes = range(g.rank(x))
    if node.op_type == "Size":
        return g.Squeeze(product(axes), [0])
    split = node.attributes.get_int("axis", 1)
    sizes = g.Concat(product(axes[:split]), product(axes[split:]), axis=0)
    known = g.constant(sizes)
    return g.Reshape(x, sizes, allowzero=None if known is not None and known.all() else 1)


@rule(Stage.LOWER, "Range")
def range_of_scalars(g: Site, node: ir.Node) -> Replacement:
    """Give Range scalars in place of vectors of one element."""
    bounds = operands(node, 3)
    if not any(map(g.shape, bounds)):
        return None
    return g.Range(*(g.Reshape(each, np.zeros(0, np.int64)) for each in bounds))


@rule(Stage.LOWER, "Unsqueeze", order=Order.LATE)
def unsqueeze_as_reshape(g: Site, node: ir.Node) -> Replacement:
    """Write an Unsqueeze whose axes are known only at run time as Reshape."""
    if len(node.inputs) < 2 or g.constant(node.inputs[1]) is not None:
        return None
    x, axes = operands(node, 2)
    if not isinstance(count := g.dim(axes, 0), int):
        raise Decline("the number of its axes is unknown")
    rank = g.rank(x) + count
    places, column = np.arange(rank), g.Reshape(g.Mod(axes, rank), [count, 1])

    def tally(flags: Value) -> Value:
        return g.ReduceSum(g.cast(flags, dtypes.INT64), [0], keepdims=0)

    is_new, new_before = tally(g.Equal(column, places)), tally(g.Less(column, places))
    # A 1 is appended to the old shape, and each new axis gathers that 1.
    sources = g.Where(g.Greater(is_new, 0), g.rank(x), g.Sub(places, new_before))
    return g.Reshape(x, g.Gather(g.Concat(g.Shape(x), [1], axis=0), sources), allowzero=1)


@rule(Stage.LOWER, "TopK", order=Order.LATE)
def top_k_as_unique(g: Site, node: ir.Node) -> Replacement:
    """Sort a vector of integers with Unique, so that equal ones stay in order."""
    x = operands(node, 1)[0]
    if g.dtype(x).kind != "i" or len(g.shape(x) or ()) != 1:
        return None
    g.require_opset(11)
    keys = g.cast(x, dtypes.INT64)
    keys = g.Sub(-1, keys) if node.attributes.get_int("largest", 1) else keys
    # OpenVINO's Unique crashes on an empty input, so append a row that is marked to sort last.
    marks = g.Concat(g.Mul(keys, 0), [1], axis=0)
    keys = g.Concat(keys, [0], axis=0)
    positions = g.Range(0, g.Gather(g.Shape(keys), 0), 1)
    order = g.Gather(g.Unique(g.stack([marks, keys, positions], 1), axis=0), 2, axis=1)
    first = g.Slice(order, [0], operands(node, 2)[1], [0])
    return [g.Gather(x, first), first]


@rule(Stage.LOWER, "Compress", order=Order.LATE)
def compress_as_gather(g: Site, node: ir.Node) -> Replacement:
    """Write Compress with NonZero and Gather."""
    x, condition = operands(node, 2)
    chosen = g.Gather(g.NonZero(condition), 0)
    if (axis := node.attributes.get_int("axis")) is None:
        return g.Gather(g.Reshape(x, [-1]), chosen)
    return g.Gather(x, chosen, axis=axis)

"""Convolution and pooling from slices, for the types and the windows that a target lacks."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.graph.removal import is_read
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.ops.shapes import END
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule

_LARGEST_WINDOW = 1024


@rule(Stage.LOWER, "Conv")
def conv_as_matmul(g: Site, node: ir.Node) -> Replacement:
    """Write Conv as one MatMul over slices of its input."""
    x, weights = operands(node, 2)
    filters, channels, *kernel = _static_shape(g, weights)
    groups = node.attributes.get_int("group", 1)
    taps = _taps(g, node, _padded(g, node, x, kernel), kernel)
    batch, *sizes = (g.size(taps[0], axis) for axis in (0, *range(2, 2 + len(kernel))))
    depth = channels * len(taps)
    stacked = g.stack(taps, 2) if taps[1:] else taps[0]
    columns = _reshaped(g, stacked, batch, [groups, depth], functools.reduce(g.Mul, sizes))
    rows = g.Reshape(weights, [groups, filters // groups, depth])
    return _with_bias(g, node, _reshaped(g, g.MatMul(rows, columns), batch, [filters], *sizes))


@rule(Stage.LOWER, "ConvTranspose", order=Order.FIRST)
def conv_transpose_then_crop(g: Site, node: ir.Node) -> Replacement:
    """Write a ConvTranspose with uneven or automatic padding as one with none, and Slice."""
    x, weights, *bias = node.inputs
    if weights is None or "output_shape" in node.attributes:
        return None
    kernel = _static_shape(g, weights)[2:]
    rank = len(kernel)
    extra = np.array(_ints(node, "output_padding", rank, 0))
    before, after = np.reshape(_ints(node, "pads", 2 * rank, 0), (2, rank))
    if _auto_pad(node).startswith("SAME"):
        spans = (np.array(kernel) - 1) * _ints(node, "dilations", rank, 1)
        total = spans + 1 + extra - _ints(node, "strides", rank, 1)
        halves = total // 2, total - total // 2
        before, after = halves if _auto_pad(node) == "SAME_UPPER" else halves[::-1]
    if min(*before, *after) < 0:
        return None
    beyond = np.maximum(extra - after, 0).tolist()
    given = attribute_values(node) | {"auto_pad": None, "pads": [0] * 2 * rank}
    whole = g.ConvTranspose(x, weights, *bias, **given | {"output_padding": beyond})
    ends = np.where(after > extra, extra - after, END)
    is_padded = any((*before, *after))
    cropped = g.Slice(whole, before, ends, list(range(2, 2 + rank))) if is_padded else whole
    return None if any(g.target.objection(each, g.facts) for each in g.nodes) else cropped


@rule(Stage.LOWER, "ConvTranspose")
def conv_transpose_as_conv(g: Site, node: ir.Node) -> Replacement:
    """Write ConvTranspose as Conv over its input spread out with zeros."""
    x, weights = operands(node, 2)
    if "output_shape" in node.attributes or _auto_pad(node).startswith("SAME"):
        raise Decline("its padding is not given as numbers")
    channels, filters, *kernel = _static_shape(g, weights)
    rank, groups = len(kernel), node.attributes.get_int("group", 1)
    strides, dilations = _ints(node, "strides", rank, 1), _ints(node, "dilations", rank, 1)
    pads, extra = _ints(node, "pads", 2 * rank, 0), _ints(node, "output_padding", rank, 0)
    for axis, stride in enumerate(strides, 2):
        if stride > 1:
            sizes = [g.size(x, each) for each in range(rank + 2)]
            sizes[axis] = g.Mul(sizes[axis], stride)
            gaps = [(stride - 1) * (each == rank + axis + 4) for each in range(2 * rank + 6)]
            x = _reshaped(g, g.Pad(g.Unsqueeze(x, [axis + 1]), gaps), *sizes)
    spans = [(width - 1) * step for width, step in zip(kernel, dilations, strict=True)]
    before = [spans[axis] - pads[axis] for axis in range(rank)]
    after = [spans[i] - pads[rank + i] + extra[i] - (strides[i] - 1) for i in range(rank)]
    grouped = g.Reshape(weights, [groups, channels // groups, filters, math.prod(kernel)])
    flipped = g.Gather(grouped, list(reversed(range(math.prod(kernel)))), axis=3)
    swapped = g.Reshape(g.Transpose(flipped, perm=[0, 2, 1, 3]), [groups * filters, -1, *kernel])
    spread = g.Pad(x, [0, 0, *before, 0, 0, *after])
    return _with_bias(g, node, g.Conv(spread, swapped, dilations=dilations, group=groups))


@rule(Stage.LOWER, "AveragePool", "MaxPool", order=Order.FIRST)
def pool_without_ceil_mode(g: Site, node: ir.Node) -> Replacement:
    """Write a pool's ceil_mode as more padding at the end, which is not counted."""
    if not node.attributes.get_int("ceil_mode") or len(node.outputs) > 1:
        return None
    (x,), kernel = operands(node, 1), list(node.attributes["kernel_shape"].as_ints())
    rank, given = len(kernel), attribute_values(node) | {"ceil_mode": None}
    if _auto_pad(node) != "NOTSET":
        raise Decline("its padding is not given as numbers")
    before, after = np.reshape(_ints(node, "pads", 2 * rank, 0), (2, rank))
    spans = (np.array(kernel) - 1) * _ints(node, "dilations", rank, 1)
    # No window may start in the padding at the end.
    longer = np.minimum(after + _ints(node, "strides", rank, 1) - 1, spans)
    if node.attributes.get_int("count_include_pad"):
        x, given["count_include_pad"] = _padded(g, node, x, kernel), None
        before, longer = 0 * before, longer - after
    if (longer < 0).any() or (longer >= kernel).any():
        raise Decline("its padding would be as wide as its window")
    return g.multi(node.op_type, 1, x, **given | {"pads": [*before.tolist(), *longer.tolist()]})


@rule(Stage.LOWER, "AveragePool")
def average_pool_as_sum(g: Site, node: ir.Node) -> Replacement:
    """Write AveragePool as a sum of slices of its input."""
    (x,) = operands(node, 1)
    if node.attributes.get_int("ceil_mode", 0):
        raise Decline("its last window may reach past the padding")
    if g.dtype(x).itemsize < 4:
        return g.cast(_average(g, node, g.cast(x, dtypes.FLOAT32)), g.dtype(x))
    return _average(g, node, x)


@rule(Stage.LOWER, "MaxPool", order=Order.FIRST)
def max_pool_without_indices(g: Site, node: ir.Node) -> Replacement:
    """Drop the indices of a MaxPool, if nothing reads them."""
    if len(node.outputs) < 2 or is_read(node.outputs[1]):
        return None
    return [g.MaxPool(*node.inputs, **attribute_values(node) | {"storage_order": None}), None]


@rule(Stage.LOWER, "MaxPool", order=Order.LATE)
def dilated_max_pool_as_slices(g: Site, node: ir.Node) -> Replacement:
    """Write a dilated MaxPool of floats as the Max of slices of its input."""
    (x,), kernel = operands(node, 1), list(node.attributes["kernel_shape"].as_ints())
    is_dilated = max(_ints(node, "dilations", 1, 1)) > 1
    if not is_dilated or len(node.outputs) > 1 or not dtypes.is_float(g.dtype(x)):
        return None
    if node.attributes.get_int("ceil_mode", 0):
        raise Decline("its last window may reach past the padding")
    padded = _padded(g, node, x, kernel, g.const(-np.inf, g.dtype(x)))
    return functools.reduce(g.Max, _taps(g, node, padded, kernel))


def _average(g: Site, node: ir.Node, x: Value) -> Value:
    kernel = list(node.attributes["kernel_shape"].as_ints())

    def total(values: Value) -> Value:
        return functools.reduce(g.Add, _taps(g, node, _padded(g, node, values, kernel), kernel))

    if node.attributes.get_int("count_include_pad", 0):
        return g.Div(total(x), math.prod(kernel))
    plane = g.Concat([1, 1], *(g.size(x, 2 + axis) for axis in range(len(kernel))), axis=0)
    return g.Div(total(x), total(g.Expand(np.ones((), g.dtype(x)), plane)))


def _static_shape(g: Site, weights: Value) -> list[int]:
    sizes = [size for size in g.shape(weights) or () if isinstance(size, int)]
    if len(sizes) < max(g.rank(weights), 3):
        raise Decline("the shape of its weights is unknown")
    return sizes


def _ints(node: ir.Node, name: str, count: int, default: int) -> list[int]:
    return list(node.attributes.get_ints(name) or [default] * count)


def _auto_pad(node: ir.Node) -> str:
    return node.attributes.get_string("auto_pad", "NOTSET")


def _padded(g: Site, node: ir.Node, x: Value, kernel: Sequence[int], *fill: Value) -> Value:
    rank = len(kernel)
    if not _auto_pad(node).startswith("SAME"):
        pads = _ints(node, "pads", 2 * rank, 0)
        return g.Pad(x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]], *fill) if any(pads) else x
    strides = _ints(node, "strides", rank, 1)
    spans = (np.array(kernel) - 1) * _ints(node, "dilations", rank, 1)
    sizes = g.Concat(*(g.size(x, 2 + axis) for axis in range(rank)), axis=0)
    total = g.Max(g.Sub(spans, g.Mod(g.Sub(sizes, 1), strides)), 0)
    smaller = g.Div(total, 2)
    halves = smaller, g.Sub(total, smaller)
    before, after = halves if _auto_pad(node) == "SAME_UPPER" else halves[::-1]
    return g.Pad(x, g.Concat([0, 0], before, [0, 0], after, axis=0), *fill)


def _taps(g: Site, node: ir.Node, x: Value, kernel: Sequence[int]) -> list[Value]:
    """One strided slice of the input for each position in the kernel."""
    if math.prod(kernel) > _LARGEST_WINDOW:
        raise Decline(f"its window has over {_LARGEST_WINDOW} elements")
    rank = len(kernel)
    strides, dilations = _ints(node, "strides", rank, 1), _ints(node, "dilations", rank, 1)
    spans = (np.array(kernel) - 1) * dilations
    starts = [np.array(place) * dilations for place in itertools.product(*map(range, kernel))]
    axes = list(range(2, 2 + rank))
    return [
        g.Slice(x, start, np.where(start == spans, END, start - spans), axes, strides)
        for start in starts
    ]


def _reshaped(g: Site, x: Value, *sizes: Value | list[int]) -> Value:
    return g.Reshape(x, g.Concat(*sizes, axis=0))


def _with_bias(g: Site, node: ir.Node, result: Value) -> Value:
    if (bias := (*node.inputs, None)[2]) is None:
        return result
    return g.Add(result, g.Reshape(bias, [-1, *[1] * (g.rank(operands(node, 2)[1]) - 2)]))

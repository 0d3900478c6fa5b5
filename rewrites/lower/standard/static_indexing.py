"""Indexing along axes of fixed sizes, for targets that lack an op or misread its indices."""

import math

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.interpreter import evaluate_node
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import if_it_runs

_MOST_PAIRS = 1 << 22
_MOST_INDICES = 1 << 16


def _fixed_shape(value: Value) -> list[int] | None:
    shape = value.shape
    return list(shape.numpy()) if shape is not None and shape.is_static() else None


@rule(Stage.LOWER, "Gather", "GatherElements", "ScatterElements", "ScatterND", order=Order.LAST)
def wrap_negative_indices(g: Site, node: ir.Node) -> Replacement:
    """Count negative indices from the front, for a target that misreads them."""
    objection = g.target.objection(node, g.facts)
    if objection is None or objection.only_rule != wrap_negative_indices.name:
        return None
    data, indices = operands(node, 2)
    if (shape := _fixed_shape(data)) is None:
        raise Decline("the sizes of its data vary")
    sizes: int | list[int] = shape[node.attributes.get_int("axis", 0)]
    if node.op_type == "ScatterND":
        sizes = shape[: (_fixed_shape(indices) or [0])[-1]]
    if indices.const_value is not None:
        given = indices.const_value.numpy()
        wrapped = g.const(np.where(given < 0, given + sizes, given), given.dtype)
    else:
        wrapped = g.Where(g.Less(indices, 0), g.Add(indices, sizes), indices)
    inputs = [data, wrapped, *node.inputs[2:]]
    return g.emit("", node.op_type, inputs, list(node.attributes.values()), 1)


@rule(Stage.LOWER, "GatherND", order=Order.LATE)
def gather_by_a_list(g: Site, node: ir.Node) -> Replacement:
    """Give GatherND a plain list of places, for a target that limits the rank of its indices."""
    data, indices = operands(node, 2)
    given, result = _fixed_shape(indices), _fixed_shape(node.outputs[0])
    if not given or len(given) == 2 or result is None or node.attributes.get_int("batch_dims"):
        return None
    rows = g.GatherND(data, g.Reshape(indices, [-1, given[-1]]))
    return if_it_runs(g, g.Reshape(rows, np.array(result, np.int64)), "GatherND")


@rule(Stage.LOWER, "DepthToSpace", "Pad", "SpaceToDepth", "Transpose", order=Order.LAST)
def rearrange_by_gather(g: Site, node: ir.Node) -> Replacement:
    """Write a small rearrangement of fixed sizes as a Gather from the flattened tensor."""
    (x,) = operands(node, 1)
    before, after = _fixed_shape(x), _fixed_shape(node.outputs[0])
    settings = [g.constant(each) for each in node.inputs[1:]]
    is_known = all(each is None or each.const_value for each in node.inputs[1:])
    if not before or not after or not is_known:
        return None
    if not 0 < (count := math.prod(before)) <= _MOST_INDICES >= math.prod(after):
        return None
    flat = g.Reshape(x, [count])
    if node.op_type == "Pad":
        if g.opset < 11 or min(g.known(operands(node, 2)[1])) < 0:
            return None
        fill, *axes = settings[1:] or [None]
        flat = g.Concat(flat, np.full(1, 0 if fill is None else fill, g.dtype(x)), axis=0)
        settings[1:] = [None, *axes]
    # The places count from 1 while the op runs, so that 0 is what a Pad adds by default.
    places = np.arange(1, count + 1).reshape(before)
    (sources,) = evaluate_node(node, [places, *settings], {"": g.opset})
    result = g.Gather(flat, np.where(sources, sources - 1, count).astype(dtypes.INT64).ravel())
    result = g.Reshape(result, after)
    return None if any(g.target.objection(each, g.facts) for each in g.nodes) else result


@rule(Stage.LOWER, "ScatterElements", order=Order.LAST)
def scatter_by_comparison(g: Site, node: ir.Node) -> Replacement:
    """Write a small scatter that adds, or takes extremes, by comparing each index to each place."""
    reduction = node.attributes.get_string("reduction", "none")
    data, indices, updates = operands(node, 3)
    sizes, counts = _fixed_shape(data), _fixed_shape(indices)
    if reduction not in ("add", "max", "min") or not sizes or not counts:
        return None
    axis = node.attributes.get_int("axis", 0) % len(sizes)
    length, count = sizes.pop(axis), counts.pop(axis)
    if sizes != counts:
        raise Decline("its indices do not span the other axes")
    if math.prod(sizes) * length * count > _MOST_PAIRS:
        raise Decline(f"it would make over {_MOST_PAIRS:,} comparisons")
    places = np.arange(length, dtype=g.dtype(indices)).reshape(-1, *[1] * (len(sizes) + 1 - axis))
    wanted = g.Unsqueeze(indices, [axis])
    hits = g.Or(g.Equal(wanted, places), g.Equal(wanted, places - length))
    others = 0 if reduction == "add" else g.Unsqueeze(data, [axis + 1])
    terms = g.Where(hits, g.Unsqueeze(updates, [axis]), others)
    reduce, combine = {
        "add": (g.ReduceSum, g.Add),
        "max": (g.ReduceMax, g.Max),
        "min": (g.ReduceMin, g.Min),
    }[reduction]
    return combine(data, reduce(terms, [axis + 1], keepdims=0))


@rule(Stage.LOWER, "TopK", order=Order.LAST)
def top_k_by_comparison(g: Site, node: ir.Node) -> Replacement:
    """Sort a few integers by counting those before each, so that equal ones stay in order."""
    (x,) = operands(node, 1)
    shape, result = _fixed_shape(x), _fixed_shape(node.outputs[0])
    if not shape or not result or g.dtype(x).kind != "i":
        return None
    axis = node.attributes.get_int("axis", -1) % len(shape)
    if math.prod(shape) * shape[axis] > _MOST_PAIRS:
        raise Decline(f"it would make over {_MOST_PAIRS:,} comparisons")
    column = [-1, *[1] * (len(shape) - axis)]
    places = np.arange(shape[axis], dtype=np.int32).reshape(column[:-1])
    own, others = g.Unsqueeze(x, [axis + 1]), g.Unsqueeze(x, [axis])
    beats = g.Greater if node.attributes.get_int("largest", 1) else g.Less
    is_tied = g.And(g.Equal(others, own), places < places.reshape(column))
    is_before = g.cast(g.Or(beats(others, own), is_tied), dtypes.INT32)
    ranks = g.Unsqueeze(g.ReduceSum(is_before, [axis + 1], keepdims=0), [axis])
    hits = g.Equal(ranks, np.arange(result[axis], dtype=np.int32).reshape(column))
    values, indices = (
        g.ReduceSum(g.Where(hits, each, 0), [axis + 1], keepdims=0)
        for each in (others, g.const(places))
    )
    return [values, g.cast(indices, dtypes.INT64)]

"""Newer forms of gathering and scattering."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value, ValueLike
from opwright.graph.matching import operands
from opwright.graph.sizes import lengthened, size_of, size_vector
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import again, count_to, is_asked_for, optional_inputs, widened


@rule(Stage.LOWER, "GatherND", "ScatterND")
def indices_as_int64(g: Site, node: ir.Node) -> Replacement:
    """Give GatherND and ScatterND the int64 indices that they need before opset 29."""
    data, indices, *updates = operands(node, len(node.inputs))
    if g.dtype(indices) != dtypes.INT32:
        return None
    indices = g.cast(indices, dtypes.INT64)
    return g.multi(node.op_type, 1, data, indices, *updates, **attribute_values(node))


@rule(Stage.LOWER, "ScatterElements", "ScatterND")
def scatter_mean_as_sums(g: Site, node: ir.Node) -> Replacement:
    """Write a scatter that takes means with scatters that add."""
    data, indices, updates = operands(node, 3)
    attributes = attribute_values(node)
    if attributes.get("reduction") != "mean":
        return None

    def total(start: ValueLike, added: ValueLike) -> Value:
        adding = attributes | {"reduction": "add"}
        return g.multi(node.op_type, 1, start, indices, added, **adding)[0]

    dtype = g.dtype(data)
    counts = total(*(g.Expand(1, g.Shape(each)) for each in (data, updates)))
    gather = g.GatherND if node.op_type == "ScatterND" else g.GatherElements
    axis = {"axis": attributes["axis"]} if "axis" in attributes else {}
    # Each term is divided first, because the sum need not fit the type.
    pairs = [(data, counts), (updates, gather(counts, indices, **axis))]
    if dtypes.is_float(dtype):
        wide = [(widened(g, term), count) for term, count in pairs]
        shares = [g.Div(term, g.cast(count, g.dtype(term))) for term, count in wide]
        return g.cast(total(*shares), dtype)
    carrier = dtype if dtype == dtypes.UINT64 else dtypes.INT64
    pairs = [(g.cast(term, carrier), g.cast(count, carrier)) for term, count in pairs]
    quotients = [g.Div(term, count) for term, count in pairs]
    left = total(*(g.Sub(t, g.Mul(q, n)) for (t, n), q in zip(pairs, quotients, strict=True)))
    counts = pairs[0][1]
    floored = g.Div(g.Sub(left, g.Mod(left, counts)), counts)
    return g.cast(g.Add(total(*quotients), floored), dtype)


@rule(Stage.LOWER, "TensorScatter")
def tensor_scatter_as_scatter_elements(g: Site, node: ir.Node) -> Replacement:
    """Write the update of a cache with ScatterElements."""
    cache, update = operands(node, 2)
    (starts,) = optional_inputs(node, 2, 3)
    rank = g.rank(cache)
    axis = node.attributes.get_int("axis", -2) % rank

    def along(vector: Value, position: int) -> Value:
        return g.Reshape(vector, np.where(np.arange(rank) == position, -1, 1))

    places = along(count_to(g, g.size(update, axis)), axis)
    if starts is not None:
        places = g.Add(places, along(starts, 0))
    if node.attributes.get_string("mode", "linear") == "circular":
        places = g.Mod(places, g.size(cache, axis))
    return g.ScatterElements(cache, g.Expand(places, g.Shape(update)), update, axis=axis)


@rule(Stage.LOWER, "Scatter", "ScatterElements")
def scatter_into_a_longer_axis(g: Site, node: ir.Node) -> Replacement:
    """Lengthen the data of a scatter by its updates, for a target that takes no more of those."""
    if not is_asked_for(g, node, "scatter-into-a-longer-axis"):
        return None
    data, indices, updates = operands(node, 3)
    axis = node.attributes.get_int("axis", 0) % g.rank(data)
    size = g.size(data, axis)
    longer = lengthened(g, data, axis, size_of(g, indices, axis), 0)
    places = g.cast(indices, dtypes.INT64)
    places = g.Where(g.Less(places, 0), g.Add(places, size), places)
    (result,) = g.multi(
        node.op_type, 1, longer, places, updates, **attribute_values(node) | {"axis": axis}
    )
    return g.Slice(result, [0], size, [axis])


@rule(Stage.LOWER, "GatherND", "ScatterND")
def index_from_the_front(g: Site, node: ir.Node) -> Replacement:
    """Add the size of its axis to each negative index of GatherND or ScatterND."""
    if not is_asked_for(g, node, "index-from-the-front"):
        return None
    data, indices, *updates = operands(node, len(node.inputs))
    if not isinstance(depth := g.dim(indices, -1), int):
        raise Decline("the length of its indices is unknown")
    first = node.attributes.get_int("batch_dims", 0)
    sizes = size_vector(g, [size_of(g, data, first + axis) for axis in range(depth)])
    places = g.cast(indices, dtypes.INT64)
    places = g.Where(g.Less(places, 0), g.Add(places, sizes), places)
    return again(g, node, [data, places, *updates])

"""For a target that keeps sizes as formulas, in a type of their own that few of its ops take.

There, Shape and a Cast to int64 give that type, and CastLike gives plain integers.
"""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.formulas import fixed_by_weights, matched_axes, origin_of
from opwright.graph.indexing import count_true
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import ANY_OP, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import again, count_to, is_asked_for


def _as_integers(g: Site, value: Value) -> Value:
    g.require_opset(15)
    return g.CastLike(value, np.int64(0))


@rule(Stage.LOWER, ANY_OP)
def sizes_as_integers(g: Site, node: ir.Node) -> Replacement:
    """Turn sizes into plain integers where they meet the data or leave the model."""
    if not is_asked_for(g, node, "sizes-as-integers"):
        return None
    if node.op_type == "Cast":
        return _as_integers(g, *operands(node, 1))
    if node.op_type in ("Shape", "Size"):
        return _as_integers(g, *again(g, node, node.inputs))
    inputs = [
        _as_integers(g, each) if each and origin_of(each, g.facts).holds_sizes else each
        for each in node.inputs
    ]
    return again(g, node, inputs)


@rule(Stage.LOWER, "Shape", "Size")
def measure_after_computing(g: Site, node: ir.Node) -> Replacement:
    """Make sizes that the data decide wait for that data, by a Max with a count that is negated."""
    if not is_asked_for(g, node, "measure-after-computing"):
        return None
    (x,) = operands(node, 1)
    count = count_true(g, g.cast(x, dtypes.BOOL))
    return _as_integers(g, g.Max(*again(g, node, [x]), g.Neg(count)))


@rule(Stage.LOWER, "Range")
def range_of_a_size(g: Site, node: ir.Node) -> Replacement:
    """Count up to a size in int64 and cast the result, so that its length stays a formula."""
    if not is_asked_for(g, node, "range-of-a-size"):
        return None
    start, limit, step = operands(node, 3)
    size = operands(limit.producer() or node, 1)[0]
    return g.cast(g.Range(int(g.known(start)), size, int(g.known(step))), g.dtype(limit))


@rule(Stage.LOWER, "Range")
def hide_positions(g: Site, node: ir.Node) -> Replacement:
    """Copy the result of Range, so that the target does not take it for a formula of positions."""
    if not is_asked_for(g, node, "hide-positions"):
        return None
    return g.Gather(g.Unsqueeze(*again(g, node, node.inputs), [0]), 0)


@rule(Stage.LOWER, "Concat", "MatMul")
def share_sizes(g: Site, node: ir.Node) -> Replacement:
    """Pass axes that must have one size through one Gather index, which shows that they do."""
    if not is_asked_for(g, node, "share-sizes"):
        return None
    inputs = operands(node, len(node.inputs))
    for group in matched_axes(node):
        dims = [g.dim(*each) for each in group]
        numbers = [dim for dim in dims if isinstance(dim, int)]
        origins = [origin_of(value, g.facts) for value, _ in group]
        is_related = len({*dims}) == 1 and not any(each.is_opaque for each in origins)
        if is_related or len(numbers) == len(dims):
            continue
        plainest = min(group, key=lambda each: origin_of(each[0], g.facts)[2:])
        places = g.const(np.arange(numbers[0])) if numbers else count_to(g, g.size(*plainest))
        inputs = [
            value if isinstance(dim, int) else g.Gather(value, places, axis=axis)
            for value, dim, (_, axis) in zip(inputs, dims, group, strict=True)
        ]
    return again(g, node, inputs)


@rule(Stage.LOWER, ANY_OP)
def fix_size_by_weights(g: Site, node: ir.Node) -> Replacement:
    """Give a layer's input the fixed size that its weights imply, such as an image's 3 channels."""
    if not is_asked_for(g, node, "fix-size-by-weights") or not (fixed := fixed_by_weights(node)):
        return None
    (x,), (axis, size) = operands(node, 1), fixed
    return again(g, node, [g.Gather(x, np.arange(size), axis=axis), *node.inputs[1:]])

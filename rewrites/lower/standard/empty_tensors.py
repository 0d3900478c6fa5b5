"""Tensors that are known to have no elements, for targets that cannot compute with one."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.matching import operands
from opwright.graph.removal import is_read
from opwright.rewrites.engine.rule import ANY_OP, Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import again


def _is_empty(value: Value) -> bool:
    return value.shape is not None and value.shape.is_static() and 0 in value.shape.numpy()


def _constant_like(g: Site, value: Value) -> Value:
    assert value.shape is not None
    return g.const(np.zeros(value.shape.numpy(), g.dtype(value)))


@rule(Stage.LOWER, ANY_OP, order=Order.FIRST)
def empty_as_constant(g: Site, node: ir.Node) -> Replacement:
    """Replace an empty result with a constant."""
    if node.op_type == "Constant" or any(map(g.target.is_above_highest_rank, node.inputs)):
        return None
    read = list(filter(is_read, node.outputs))
    if read and all(map(_is_empty, read)):
        return [_constant_like(g, value) if is_read(value) else None for value in node.outputs]
    return None


# Last, because OpenVINO takes an empty constant for a scalar, and has no need of one.
@rule(Stage.LOWER, ANY_OP, order=Order.LAST)
def empty_input_as_constant(g: Site, node: ir.Node) -> Replacement:
    """Replace an empty input with a constant."""
    if any(map(g.target.is_above_highest_rank, node.inputs)):
        return None
    varying = {each for each in node.inputs if each and _is_empty(each) and not each.const_value}
    if not varying or node.domain or any(each.is_ref() for each in node.attributes.values()):
        return None
    inputs = [_constant_like(g, each) if each and each in varying else each for each in node.inputs]
    return again(g, node, inputs)


@rule(Stage.LOWER, "Split", order=Order.FIRST)
def split_without_empty_pieces(g: Site, node: ir.Node) -> Replacement:
    """Leave a Split's empty pieces out of it, and give constants for them."""
    axis = node.attributes.get_int("axis", 0)
    sizes = [g.dim(value, axis) for value in node.outputs if not _is_empty(value)]
    if len(sizes) in (0, len(node.outputs)) or not all(isinstance(size, int) for size in sizes):
        return None
    (x,) = operands(node, 1)
    pieces = iter(g.split(x, sizes, axis, len(sizes)) if len(sizes) > 1 else [x])
    return [_constant_like(g, each) if _is_empty(each) else next(pieces) for each in node.outputs]


@rule(Stage.LOWER, "Concat", order=Order.FIRST)
def concat_without_empty_pieces(g: Site, node: ir.Node) -> Replacement:
    """Leave a Concat's empty inputs out of it."""
    pieces = [each for each in operands(node, len(node.inputs)) if not _is_empty(each)]
    if len(pieces) in (0, len(node.inputs)):
        return None
    return g.Concat(*pieces, axis=node.attributes.get_int("axis")) if pieces[1:] else pieces[0]

"""Paddle broadcasts the operands of a Where by adding zeros to each. Where does that itself."""

import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.matching import made_by, operands
from opwright.models import dtypes
from opwright.models.graphs import element_type
from opwright.ops.shapes import Shape
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule

_DEEPEST_SUM = 4


@rule(Stage.FUSE, "Where")
def drop_broadcast_by_zeros(g: Site, node: ir.Node) -> Replacement:
    """Remove the zeros that were added to a Where's operands only to broadcast them."""
    bare: list[Value] = []
    zero_shapes: list[Shape] = []
    for operand in operands(node, 3):
        add = made_by(_behind(operand, "Cast" if not bare else "Identity"), "Add")
        if add is None or (shapes := _shapes_of_zeros(g, operands(add, 2)[1])) is None:
            return None
        bare.append(operands(add, 2)[0])
        zero_shapes += shapes
    bare[0] = _behind(bare[0], "Cast")
    given = list(map(g.shape, bare))
    given += [(1,) * rank for rank in range(max(len(shape or ()) for shape in given) + 1)]
    if element_type(bare[0]) != dtypes.BOOL or not all(
        shape is not None and None not in shape and shape in given for shape in zero_shapes
    ):
        return None
    return g.Where(*bare)


def _behind(value: Value, op: str) -> Value:
    while node := made_by(value, "Identity", op):
        (value,) = operands(node, 1)
        if element_type(value) == dtypes.BOOL:
            break
    return value


def _shapes_of_zeros(g: Site, value: Value, depth: int = _DEEPEST_SUM) -> list[Shape] | None:
    """If `value` is a sum of tensors of zeros, their shapes."""
    while node := made_by(value, "Identity", "Cast"):
        (value,) = operands(node, 1)
    if depth and (add := made_by(value, "Add")):
        left, right = (_shapes_of_zeros(g, each, depth - 1) for each in operands(add, 2))
        return None if left is None or right is None else left + right
    expand = made_by(value, "Expand")
    known = g.constant(expand.inputs[0] if expand else value)
    if known is None or known.size != 1 or known.any():
        return None
    return [g.shape(value)]

"""Paddle broadcasts the operands of a Where by adding zeros to each. Where does that itself."""

from opwright.graph.builder import Builder, Value
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import Match, look_through, op, through
from opwright.models import dtypes
from opwright.models.graphs import element_type
from opwright.ops.shapes import Shape
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule

_DEEPEST_SUM = 4
_NAMES = ("condition", "chosen", "other")
# The condition is cast to a number for the addition, and back again.
_CONDITION = through("condition", "Cast").where(
    lambda g, m: element_type(m["condition"]) == dtypes.BOOL
)
_WITH_ZEROS = op.Where(
    op.Cast(op.Add(_CONDITION, "condition's zeros")),
    op.Add("chosen", "chosen's zeros"),
    op.Add("other", "other's zeros"),
)


def _adds_only_zeros(g: Builder, m: Match) -> bool:
    """Zeros whose shapes broadcast no further than the operands themselves do."""
    given = [g.shape(m[name]) for name in _NAMES]
    given += [(1,) * rank for rank in range(max(len(shape or ()) for shape in given) + 1)]
    shapes = [shape for name in _NAMES for shape in _shapes_of_zeros(g, m[f"{name}'s zeros"])]
    return all(shape is not None and None not in shape and shape in given for shape in shapes)


def _shapes_of_zeros(g: Builder, value: Value, depth: int = _DEEPEST_SUM) -> list[Shape]:
    """The shape of each term of a sum, or None for a term that may not be zero."""
    value = look_through(value, "Identity", "Cast")
    if depth and (add := made_by(value, "Add")):
        return [shape for x in operands(add, 2) for shape in _shapes_of_zeros(g, x, depth - 1)]
    known = g.constant(look_through(value, "Expand"))
    return [None if known is None or known.size != 1 or known.any() else g.shape(value)]


@rule(Stage.FUSE, _WITH_ZEROS.where(_adds_only_zeros).shared())
def drop_broadcast_by_zeros(g: Site, m: Match) -> Replacement:
    """Remove the zeros that were added to a Where's operands only to broadcast them."""
    return g.Where(*(m[name] for name in _NAMES))

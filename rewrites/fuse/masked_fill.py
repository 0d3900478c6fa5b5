"""Where with a single value on one side, as MaskedFill."""

from typing import NamedTuple

from opwright.graph.builder import Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import bare_mask
from opwright.graph.patterns import Match, capture, op, scalar
from opwright.models import dtypes
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.float16 import is_unrounded

FILL_OP = MASKED_FILL.qualified_name
_LONGEST_SHAPE = 16
_VALUE = scalar("value")
_WHERE = op.Where("mask", _VALUE, "x") | op.Where("mask", "x", _VALUE).named("swapped")
FILL = _WHERE | op(MASKED_FILL)("x", "mask", "value", invert=capture("invert"))


class Fill(NamedTuple):
    x: Value
    mask: Value
    invert: bool
    value: Value


def fill_of(m: Match) -> Fill:
    """What a match of `FILL` does."""
    if "invert" in m:
        return Fill(m["x"], m["mask"], bool(m["invert"]), m["value"])
    mask, is_inverted = bare_mask(m["mask"])
    return Fill(m["x"], mask, is_inverted != ("swapped" in m), m["value"])


@rule(Stage.FUSE, _WHERE)
def fuse_masked_fill(g: Site, m: Match) -> Replacement:
    """Turn a Where that has one value on either side into MaskedFill."""
    x, mask, invert, value = fill_of(m)
    if is_constant(m.value, g.facts) or _is_a_shape(g, m.value):
        return None  # the runtime folds it away
    if is_unrounded(g, x) or is_unrounded(g, value):
        raise Decline("onnxruntime keeps its float16 operands in float32")
    return [g.call(MASKED_FILL, x, mask, g.scalar(value), invert=int(invert))]


def _is_a_shape(g: Site, value: Value) -> bool:
    length = g.dim(value, 0) if len(g.shape(value) or ()) == 1 else None
    is_short = isinstance(length, int) and length <= _LONGEST_SHAPE
    gives_sizes = any(use.node.op_type in ("Expand", "Reshape") and use.idx for use in value.uses())
    return g.dtype(value) == dtypes.INT64 and is_short and gives_sizes

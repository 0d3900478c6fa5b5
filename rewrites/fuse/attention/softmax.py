"""Softmax with what comes just before and after it, as MaskedSoftmax."""

import onnx_ir as ir

from opwright.graph.patterns import Match, op
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.attention.logits import (
    SOFTMAX,
    Logits,
    absorb,
    softmax_of,
    with_boolean_bias,
)

_IS_NAN = op.IsNaN(SOFTMAX)
_NAN_GUARD = (
    op.Where(_IS_NAN, 0, SOFTMAX)
    | op.Where(op.Not(_IS_NAN), SOFTMAX, 0)
    | op(MASKED_FILL)(SOFTMAX, _IS_NAN, 0, invert=0)
)


def _write(g: Site, logits: Logits) -> Replacement:
    return [g.call(MASKED_SOFTMAX, logits.scores, *logits.inputs(), **logits.attributes())]


@rule(Stage.FUSE, "Softmax")
def fuse_masked_softmax(g: Site, node: ir.Node) -> Replacement:
    """Fold a scale, a fill and an additive mask into the Softmax that follows them."""
    logits = absorb(g, softmax_of(g, node))
    if logits.scale is None and logits.mask is None and logits.bias is None:
        return None
    return _write(g, with_boolean_bias(g, logits))


@rule(Stage.FUSE, _NAN_GUARD)
def fuse_nan_guard(g: Site, m: Match) -> Replacement:
    """Fold the replacement of NaN by zero into the softmax that it follows."""
    return _write(g, softmax_of(g, m.node("weights")).but(zeroes="nan_rows"))

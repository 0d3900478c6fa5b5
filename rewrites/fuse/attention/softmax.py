"""Softmax with what comes just before and after it, as MaskedSoftmax."""

import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.matching import made_by
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.attention.logits import (
    FILL_OP,
    SOFTMAX_OP,
    Logits,
    absorb,
    fill_of,
    is_private,
    softmax_of,
    with_boolean_bias,
)


def _write(g: Site, logits: Logits) -> Value:
    result: Value = g.call(MASKED_SOFTMAX, logits.scores, *logits.inputs(), **logits.attributes())
    return result


@rule(Stage.FUSE, "Softmax")
def fuse_masked_softmax(g: Site, node: ir.Node) -> Replacement:
    """Fold a scale, a fill and an additive mask into the Softmax that follows them."""
    logits = absorb(g, softmax_of(g, node))
    if logits.scale is None and logits.mask is None and logits.bias is None:
        return None
    return _write(g, with_boolean_bias(g, logits))


@rule(Stage.FUSE, "Where", FILL_OP)
def fuse_nan_guard(g: Site, node: ir.Node) -> Replacement:
    """Fold the replacement of NaN by zero into the softmax that it follows."""
    fill = fill_of(g, node)
    if fill is None or fill.invert or g.constant(fill.value) != 0:
        return None
    softmax, test = made_by(fill.x, "Softmax", SOFTMAX_OP), made_by(fill.mask, "IsNaN")
    if softmax is None or test is None or test.inputs[0] is not fill.x:
        return None
    if not (is_private(fill.x, readers=2) and is_private(fill.mask)):
        return None
    return _write(g, softmax_of(g, softmax).but(zeroes="nan_rows"))

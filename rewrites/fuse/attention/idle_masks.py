"""Masks that hide nothing, which torch.export writes for a vision model's attention."""

import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.patterns import look_through, op, through
from opwright.models.graphs import attribute_values
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule

_COPYING = ("Expand", "Identity", "Reshape", "Unsqueeze")
_ALWAYS_TRUE = op.GreaterOrEqual(through(op.Range(0, "limit", 1), *_COPYING), 0).shared()
_LARGEST_MASK = 1 << 24


def _is_always(g: Builder, mask: Value, truth: bool) -> bool:
    source = look_through(mask, *_COPYING)
    if (known := g.constant(source, _LARGEST_MASK)) is not None:
        return bool((known == truth).all())
    return truth and _ALWAYS_TRUE.match(g, source) is not None


@rule(Stage.FUSE_LATE, MASKED_ATTENTION)
def drop_idle_mask(g: Site, node: ir.Node) -> Replacement:
    """Drop a mask of MaskedAttention that is known to hide nothing."""
    *rest, mask, bias, spans = MASKED_ATTENTION.padded(node.inputs)
    given = attribute_values(node)
    if mask is None or spans or not _is_always(g, mask, bool(given.get("invert"))):
        return None
    result = g.call(MASKED_ATTENTION, *rest, None, bias, **given)
    shape = g.shape(result) or (None,)  # the mask may have broadcast it
    return [result] if None not in shape and shape == g.shape(node.outputs[0]) else None

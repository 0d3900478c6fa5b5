"""Rotary positions as Rotary, moved ahead of the Transpose that puts the heads first.

Attention then takes that Transpose in, as it does in a model without rotary positions.
"""

from opwright.graph.builder import Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import Match, capture
from opwright.graph.patterns.canonical.rotary import any_rotary
from opwright.models import dtypes
from opwright.ops.builtin.rotary.definition import ROTARY
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.attention.operands import merged_heads, trace
from opwright.rewrites.fuse.float16 import as_float32, narrowed

_ROTARY = any_rotary(
    "x", "cos", "sin", interleaved=capture("interleaved"), by_pair=capture("by_pair")
)


@rule(Stage.FUSE, _ROTARY)
def fuse_rotary(g: Site, m: Match) -> Replacement:
    """Apply rotary positions on the Rotary kernel."""
    x, shape = m["x"], g.shape(m["x"]) or ()
    if is_constant(x, g.facts):
        return None
    if g.dtype(x) not in (dtypes.FLOAT32, dtypes.FLOAT16):
        raise Decline(f"there is no kernel for {g.dtype(x)}")
    if len(shape) != 4 or None in shape or g.shape(m.value) != shape:
        raise Decline("its input is not known to have rank 4 and the shape of its result")
    source, order, _ = trace(g, x, takes_scale=False)
    heads, size, head_axis = g.dim(source, 2), g.dim(source, 3), order.index(2)
    tables = [g.with_rank(m[name], 4) for name in ("cos", "sin")]
    is_by_token = order[3] == 3 and all(g.dim(table, head_axis) == 1 for table in tables)
    if not (is_by_token and isinstance(heads, int) and isinstance(size, int)):
        raise Decline("its input does not come as [batch, tokens, heads, size], with fixed heads")
    is_swapped = order.index(0) > order.index(1)
    tables = [_without_head_axis(g, table, head_axis) for table in tables]
    tables = [g.Transpose(table, perm=[1, 0, 2]) if is_swapped else table for table in tables]
    layout = {name: int(m[name]) for name in ("interleaved", "by_pair")}
    inputs = [as_float32(g, each) for each in (merged_heads(g, source, heads * size), *tables)]
    turned = narrowed(g, g.call(ROTARY, *inputs, heads=heads, **layout), g.dtype(x))
    by_head = g.Reshape(turned, [0, 0, heads, size])
    return by_head if list(order) == sorted(order) else g.Transpose(by_head, perm=list(order))


def _without_head_axis(g: Site, table: Value, axis: int) -> Value:
    """What it was before it got that axis, if possible, since all layers share that."""
    if node := made_by(table, "Unsqueeze"):
        earlier, shape = operands(node, 1)[0], g.shape(table) or ()
        if None not in shape and g.shape(earlier) == (*shape[:axis], *shape[axis + 1 :]):
            return earlier
    return g.Squeeze(table, [axis])

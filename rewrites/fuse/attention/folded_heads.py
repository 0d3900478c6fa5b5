"""Attention that multiplies as [batch * heads, ...] but masks as [batch, heads, ...]."""

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import operands
from opwright.graph.patterns import Pattern, capture, is_private, op
from opwright.rewrites.fuse.attention.logits import Logits, absorb


def _differ_by_folding(g: Builder, folded: Value, unfolded: Value) -> bool:
    flat, whole = g.shape(folded) or (), g.shape(unfolded) or ()
    return (len(flat), len(whole)) == (3, 4) and None not in flat[1:] and flat[1:] == whole[2:]


def folding(by_head: Pattern) -> Pattern:
    """A Reshape from [batch, heads, ...] to [batch * heads, ...]."""
    reshape = op.Reshape(by_head, ...)
    return reshape.where(lambda g, m: _differ_by_folding(g, m.value, *operands(m.node(), 1)))


_FOLDING = folding(capture("by head"))
_UNFOLDING = op.Reshape("flat", "sizes").where(
    lambda g, m: _differ_by_folding(g, m["flat"], m.value)
)


def unfold(
    g: Builder, logits: Logits, weights: Value, is_folded_after_softmax: bool
) -> tuple[Logits, Value | None]:
    """Follow the scores back to a product with folded heads, and give [batch, heads] too.

    If there is no such product, gives `logits` as it is and None.
    """
    inside = logits
    if not is_folded_after_softmax:
        folded = _FOLDING.match(g, logits.scores)
        if folded is None or logits.mask or logits.bias or not is_private(logits.scores):
            return logits, None
        inside = absorb(g, logits.but(scores=folded["by head"]), through_casts=True)
    m = _UNFOLDING.match(g, inside.scores)
    if m is None or not is_private(m.value) or g.shape(m["flat"]) != g.shape(weights):
        if is_folded_after_softmax:
            raise Decline("the heads are folded into the batch for only one of the two products")
        return logits, None
    flat, heads = m["flat"], g.dim(m.value, 1)
    # Shape inference can follow a constant, but not a Slice of the sizes.
    leading = g.const([-1, heads]) if isinstance(heads, int) else g.Slice(m["sizes"], [0], [2], [0])

    def lift(operand: Value) -> Value:
        is_shared = g.rank(operand) < 3 or g.dim(operand, 0) == 1
        return operand if is_shared else by_head(g, operand, leading, flat)

    return absorb(g, inside.but(scores=flat), True, lift), leading


def by_head(g: Builder, tensor: Value, batch_and_heads: Value, scores: Value) -> Value:
    if g.rank(tensor) != 3 or g.dim(tensor, 0) != (g.dim(scores, 0) or ""):
        raise Decline("an operand is not known to have an entry for each of batch * heads")
    m, known = _FOLDING.match(g, tensor), g.constant(batch_and_heads)
    if m and known is not None and g.dim(m["by head"], 1) == known[1]:
        return operands(m.node(), 1)[0]
    sizes = g.Concat(batch_and_heads, g.size(tensor, 1), g.size(tensor, 2), axis=0)
    return g.Reshape(tensor, sizes)

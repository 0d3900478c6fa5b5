"""Products on [batch * heads, ...], whose scores are masked as [batch, heads, ...]."""

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import made_by, operands
from opwright.rewrites.fuse.attention.logits import Logits, absorb, is_private


def _differ_by_folding(g: Builder, folded: Value, unfolded: Value) -> bool:
    flat, whole = g.shape(folded) or (), g.shape(unfolded) or ()
    return (len(flat), len(whole)) == (3, 4) and None not in flat[1:] and flat[1:] == whole[2:]


def before_folding(g: Builder, value: Value) -> Value | None:
    source = (reshape := made_by(value, "Reshape")) and operands(reshape, 1)[0]
    return source if source and _differ_by_folding(g, value, source) else None


def unfold(
    g: Builder, logits: Logits, weights: Value, is_folded_after_softmax: bool
) -> tuple[Logits, Value | None]:
    """Follow the scores back to their folded form. Also gives the batch and the heads, if so."""
    inside = logits
    if not is_folded_after_softmax:
        unfolded = before_folding(g, logits.scores)
        if unfolded is None or logits.mask or logits.bias or not is_private(logits.scores):
            return logits, None
        inside = absorb(g, logits.but(scores=unfolded), through_casts=True)
    reshape = made_by(inside.scores, "Reshape")
    flat = reshape and is_private(inside.scores) and operands(reshape, 1)[0]
    if not (flat and _differ_by_folding(g, flat, inside.scores)) or (
        g.shape(flat) != g.shape(weights)
    ):
        if is_folded_after_softmax:
            raise Decline("the heads are folded into the batch for only one of the two products")
        return logits, None
    assert reshape is not None
    batch_and_heads = _leading_sizes(g, operands(reshape, 2)[1], g.dim(inside.scores, 1))

    def lift(operand: Value) -> Value:
        is_shared = g.rank(operand) < 3 or g.dim(operand, 0) == 1
        return operand if is_shared else by_head(g, operand, batch_and_heads, flat)

    return absorb(g, inside.but(scores=flat), True, lift), batch_and_heads


def _leading_sizes(g: Builder, sizes: Value, heads: object) -> Value:
    if isinstance(heads, int):  # in a form that inference can follow
        return g.const([-1, heads])
    return g.Slice(sizes, [0], [2], [0])


def by_head(g: Builder, tensor: Value, batch_and_heads: Value, scores: Value) -> Value:
    if g.rank(tensor) != 3 or g.dim(tensor, 0) != (g.dim(scores, 0) or ""):
        raise Decline("an operand may be shared by the folded heads")
    source = before_folding(g, tensor)
    known = g.constant(batch_and_heads)
    if source is not None and known is not None and g.dim(source, 1) == known[1]:
        return source
    sizes = g.Concat(batch_and_heads, g.size(tensor, 1), g.size(tensor, 2), axis=0)
    return g.Reshape(tensor, sizes)

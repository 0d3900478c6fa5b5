"""Reading backwards from a query, a key or a value, past the nodes that only rearrange it."""

from collections.abc import Sequence
from typing import NamedTuple

from opwright.graph.builder import Builder, Value
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import Match, is_no_op, look_through, op
from opwright.ops.builtin.masked_attention.definition import SWAP_HEADS_AND_TOKENS
from opwright.ops.shapes import Dims
from opwright.rewrites.fuse.attention.logits import SCALED, factor_of, times

_RESHAPED = op.Reshape("source", ...)
# How torch.export swaps the last two axes of the keys.
_SWAPPED_AT_RANK_3 = op.Reshape(op.Transpose(_RESHAPED.named("flat"), perm=[0, 2, 1]), ...).shared()
# How each query head gets its own copy of a shared key or value head.
_WITH_NEW_AXIS = op("Unsqueeze", "Reshape")("source", ...).named("with new axis")
_REPEATED = op.Reshape(op.Expand(_WITH_NEW_AXIS, ...).named("copies"), ...).shared()


class Arranged(NamedTuple):
    """`Transpose(source, order) * scale`, perhaps with each head repeated."""

    source: Value
    order: tuple[int, ...]
    scale: Value | None = None

    def transposed(self, source: Value, order: Sequence[int]) -> "Arranged":
        """The same tensor, expressed from one Transpose further back."""
        return Arranged(source, tuple(order[axis] for axis in self.order), self.scale)

    def dims(self, g: Builder) -> Dims:
        return tuple(g.dim(self.source, axis) for axis in self.order)


def swap_last_two(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def trace(
    g: Builder, value: Value, is_transposed: bool = False, takes_scale: bool = True
) -> Arranged:
    """Where `value` comes from. With `is_transposed`, its last two axes are to be swapped."""
    rank = g.rank(value)
    found = Arranged(value, swap_last_two(rank) if is_transposed else tuple(range(rank)))
    while True:
        found = found._replace(source=look_through(found.source, is_no_op))
        if transpose := made_by(found.source, "Transpose"):
            order = transpose.attributes.get_ints("perm") or range(rank)[::-1]
            found = found.transposed(operands(transpose, 1)[0], order)
        elif (m := _SWAPPED_AT_RANK_3.match(g, found.source)) and _swaps_last_two(g, m):
            found = found.transposed(m["source"], swap_last_two(rank))
        elif takes_scale and (m := SCALED.match(g, found.source)):
            found = Arranged(m["x"], found.order, times(g, found.scale, factor_of(g, m)))
        else:
            return found


def _swaps_last_two(g: Builder, m: Match) -> bool:
    before, flat = g.shape(m["source"]) or (None,), g.shape(m["flat"]) or ()
    if None in before or len(before) < 2 or flat[1:] != before[-2:]:
        return False
    return g.shape(m.value) == (*before[:-2], before[-1], before[-2])


def without_repeated_heads(g: Builder, found: Arranged, query_heads: object) -> Arranged:
    """The shared heads themselves, if they were repeated. The op shares them without a copy."""
    m = _REPEATED.match(g, found.source)
    if m is None or len(found.order) != 4 or found.dims(g)[1] != query_heads:
        return found
    axis, shared = found.order[1], m["source"]
    few, copies = g.shape(shared) or (), g.dim(m["copies"], axis + 1)
    count = g.dim(shared, axis)
    if len(few) != 4 or None in few or not (isinstance(count, int) and isinstance(copies, int)):
        return found
    before, after = few[:axis], few[axis + 1 :]
    expected = [
        (*before, *middle, *after) for middle in ((count, 1), (count, copies), (count * copies,))
    ]
    if [g.shape(each) for each in (m["with new axis"], m["copies"], m.value)] != expected:
        return found
    earlier = trace(g, shared, takes_scale=False)
    return found.transposed(earlier.source, earlier.order)


def as_input(g: Builder, found: Arranged, heads: int | None = None) -> tuple[Value, int | None]:
    """The operand in the layout that needs the fewest copies.

    Also gives the number of heads if that layout is [batch, tokens, heads * head size]. It is
    used only if that number equals `heads`, when `heads` is given.
    """
    source, order = found.source, list(found.order)
    if order == sorted(order):
        return source, None
    _, count, _, size = found.dims(g) if len(order) == 4 else (None,) * 4
    is_static = isinstance(count, int) and isinstance(size, int) and count * size > 0
    if order != SWAP_HEADS_AND_TOKENS or not is_static or heads not in (None, count):
        return g.Transpose(source, perm=order), None
    assert isinstance(count, int) and isinstance(size, int)
    return merged_heads(g, source, count * size), count


def merged_heads(g: Builder, by_head: Value, width: int) -> Value:
    """From [batch, tokens, heads, head size] to [batch, tokens, width]."""
    merged = (g.dim(by_head, 0), g.dim(by_head, 1), width)
    if (m := _RESHAPED.match(g, by_head)) and None not in merged and g.shape(m["source"]) == merged:
        return operands(m.node(), 1)[0]
    return g.Reshape(by_head, [0, 0, width])

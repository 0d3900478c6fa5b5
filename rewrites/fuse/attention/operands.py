"""Reading backwards from a query, a key or a value, past the nodes that only rearrange it."""

from collections.abc import Sequence
from typing import NamedTuple

from opwright.graph.builder import Builder, Value
from opwright.graph.matching import made_by, operands
from opwright.ops.builtin.masked_attention.definition import SWAP_HEADS_AND_TOKENS
from opwright.ops.shapes import Dims
from opwright.rewrites.fuse.attention.logits import scaled_source, times, unchanged_source


class Arranged(NamedTuple):
    """`Transpose(source, order) * scale`, perhaps with each head repeated."""

    source: Value
    order: tuple[int, ...]
    scale: Value | None = None

    def transposed(self, source: Value, order: Sequence[int]) -> "Arranged":
        """The same, given that our source is `Transpose(source, order)`."""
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
        if (source := unchanged_source(g, found.source)) is not None:
            found = found._replace(source=source)
        elif transpose := made_by(found.source, "Transpose"):
            order = transpose.attributes.get_ints("perm") or range(rank)[::-1]
            found = found.transposed(operands(transpose, 1)[0], order)
        elif (source := _swapped_through_rank_three(g, found.source)) is not None:
            found = found.transposed(source, swap_last_two(rank))
        elif takes_scale and (scaled := scaled_source(g, found.source)):
            found = Arranged(scaled[0], found.order, times(g, found.scale, scaled[1]))
        else:
            return found


def _swapped_through_rank_three(g: Builder, value: Value) -> Value | None:
    """The source of Reshape, Transpose, Reshape that together swap its last two axes."""
    outer = made_by(value, "Reshape")
    transpose = outer and made_by(outer.inputs[0], "Transpose")
    inner = transpose and made_by(transpose.inputs[0], "Reshape")
    if not (transpose and inner) or list(transpose.attributes.get_ints("perm", ())) != [0, 2, 1]:
        return None
    (source,) = operands(inner, 1)
    before, flat = g.shape(source) or (None,), g.shape(inner.outputs[0]) or ()
    if None in before or len(before) < 2 or flat[1:] != before[-2:]:
        return None
    return source if g.shape(value) == (*before[:-2], before[-1], before[-2]) else None


def without_repeated_heads(g: Builder, found: Arranged, query_heads: object) -> Arranged:
    """Undo Unsqueeze, Expand, Reshape that give each query head a copy of a shared head."""
    reshape = made_by(found.source, "Reshape")
    expand = reshape and made_by(reshape.inputs[0], "Expand")
    if expand is None or len(found.order) != 4 or found.dims(g)[1] != query_heads:
        return found
    axis, (spaced,) = found.order[1], operands(expand, 1)
    while (source := unchanged_source(g, spaced)) is not None:
        spaced = source
    if (unsqueeze := made_by(spaced, "Unsqueeze", "Reshape")) is None:
        return found
    (shared,) = operands(unsqueeze, 1)
    few, copies = g.shape(shared) or (), g.dim(expand.outputs[0], axis + 1)
    count = g.dim(shared, axis)
    if len(few) != 4 or None in few or not (isinstance(count, int) and isinstance(copies, int)):
        return found
    before, after = few[:axis], few[axis + 1 :]
    expected = [
        (*before, *middle, *after) for middle in ((count, 1), (count, copies), (count * copies,))
    ]
    if [g.shape(each) for each in (spaced, expand.outputs[0], found.source)] != expected:
        return found
    earlier = trace(g, shared, takes_scale=False)
    return found.transposed(earlier.source, earlier.order)


def as_input(g: Builder, found: Arranged, heads: int | None = None) -> tuple[Value, int | None]:
    """The cheapest form that the op takes, and the count of heads if they lie side by side.

    `heads` is a count that the result has to share with another input.
    """
    source, order = found.source, list(found.order)
    if order == sorted(order):
        return source, None
    _, count, _, size = found.dims(g) if len(order) == 4 else (None,) * 4
    is_static = isinstance(count, int) and isinstance(size, int) and count * size > 0
    if order != SWAP_HEADS_AND_TOKENS or not is_static or heads not in (None, count):
        return g.Transpose(source, perm=order), None
    assert isinstance(count, int) and isinstance(size, int)
    merged = (g.dim(source, 0), g.dim(source, 1), count * size)
    reshape = made_by(source, "Reshape")
    if reshape and None not in merged and g.shape(operands(reshape, 1)[0]) == merged:
        return operands(reshape, 1)[0], count
    return g.Reshape(source, [0, 0, count * size]), count

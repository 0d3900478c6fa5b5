"""Rotary positions: `x * cos + concat(-second half of x, first half of x) * sin`.

`cos` and `sin` broadcast against x, which is usually [batch, heads, tokens, head size].
"""

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline
from opwright.graph.inference import constant_integers
from opwright.graph.matching import operands
from opwright.graph.patterns.nodes import LAST_AXIS, CanonicalNode, CanonicalOp, is_last_axis, op
from opwright.graph.patterns.pattern import Match
from opwright.models.graphs import describe


def _are_halves(g: Builder, match: Match) -> bool:
    size, first, second = g.dim(match["x"], -1), match.node("first"), match.node("second")
    if not isinstance(size, int) or size % 2:
        return False
    ends = constant_integers(second, 2, "ends")
    is_to_end = constant_integers(second, 1, "starts") == [size // 2] or (ends and ends[0] >= size)
    return bool(is_to_end and constant_integers(first, 1, "starts") == [0]) and all(
        is_last_axis(constant_integers(half, 3, "axes"), match["x"])
        and constant_integers(half, 4, "steps", [1]) == [1]
        and g.dim(half.outputs[0], -1) == size // 2
        for half in (first, second)
    )


_HALF = op.Slice("x", ...)
_TURNED = op.Concat(op.Neg(_HALF.named("second")), _HALF.named("first"), axis=LAST_AXIS)
_SPELLED_OUT = op.Add(op.Mul("x", "cos"), op.Mul(_TURNED, "sin")).where(
    _are_halves, "the slices are not known to be the two halves of the last axis"
)


def _read(g: Builder, node: ir.Node) -> CanonicalNode | None:
    if node.op_type == "Add":
        if (match := _SPELLED_OUT.match_or_decline(g, node.outputs[0])) is None:
            return None
        return CanonicalNode([match["x"], match["cos"], match["sin"]], {}, match.nodes)
    if node.domain:
        x, given, cos, sin = operands(node, 4)
        positions: ir.Value | None = given
    else:
        (x, cos, sin), positions = operands(node, 3), (*node.inputs, None)[3]
    get, pairs = node.attributes.get_int, g.dim(cos, -1)
    is_whole = isinstance(pairs, int) and g.dim(x, -1) == 2 * pairs
    if g.rank(x) != 4 or not is_whole or get("rotary_embedding_dim", 0) not in (0, g.dim(x, -1)):
        raise Decline(f"{describe(node)} does not turn whole heads of a tensor of rank 4")
    if (
        get("interleaved")
        or get("is_packed_batching")
        or node.attributes.get_float("scale", 1) != 1
    ):
        raise Decline(f"{describe(node)} is interleaved, packed or scaled")
    if positions is not None:
        if g.rank(positions) != 2 or g.dim(positions, 1) != g.dim(x, 2):
            raise Decline(f"{describe(node)} is not known to have a position for each token")
        cos, sin = g.Gather(cos, positions), g.Gather(sin, positions)
    tables = [g.Unsqueeze(g.Concat(table, table, axis=2), [1]) for table in (cos, sin)]
    return CanonicalNode([x, *tables], {}, [node])


rotary = CanonicalOp(
    "Rotary", ("Add", "RotaryEmbedding", "com.microsoft::RotaryEmbedding"), (), _read
)

"""Rotary positions: each pair (a, b) of features becomes (a * cos - b * sin, b * cos + a * sin).

`cos` and `sin` broadcast against x, which is usually [batch, heads, tokens, head size].
"""

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import made_by, operands, pieces_of
from opwright.graph.patterns.leaves import capture
from opwright.graph.patterns.looking import is_no_op, look_through
from opwright.graph.patterns.nodes import LAST_AXIS, CanonicalNode, CanonicalOp, is_last_axis, op
from opwright.graph.patterns.pattern import Match, Pattern
from opwright.models.graphs import describe

_ROTARY_OPS = ("RotaryEmbedding", "com.microsoft::RotaryEmbedding")


def _part(value: Value) -> tuple[Value, range] | None:
    """The tensor from whose last axis `value` was cut, and which features it took."""
    value = look_through(value, is_no_op)
    node = made_by(value, "Slice", "Split")
    if node is None or (cut := pieces_of(node)) is None:
        return None
    source, (axis, pieces) = look_through(operands(node, 1)[0], is_no_op), cut
    return (source, pieces[node.outputs.index(value)]) if is_last_axis(axis, source) else None


def _paired(g: Builder, m: Match) -> Value | None:
    """The tensor whose pairs are "first" and "second"."""
    if not (first := _part(m["first"])) or not isinstance(size := g.dim(x := first[0], -1), int):
        return None
    places = [range(size // 2), range(size // 2, size)]
    if "neighbours" in m:
        places = [range(0, size, 2), range(1, size, 2)]
    is_whole = size % 2 == 0 and [first, _part(m["second"])] == [(x, each) for each in places]
    return x if is_whole and ("x" not in m or look_through(m["x"], is_no_op) is x) else None


def _with_last_axis(inner: Pattern) -> Pattern:
    def adds_last_axis(g: Builder, m: Match) -> bool:
        shape = g.shape(m.node().inputs[0] or m.value)
        return shape is not None and g.shape(m.value) == (*shape, 1)

    return op("Unsqueeze", "Reshape")(inner, ...).where(adds_last_axis)


def _merges_last_axes(g: Builder, m: Match) -> bool:
    *leading, pairs, _ = g.shape(*operands(m.node(), 1)) or (None, None)
    is_known = isinstance(pairs, int) and None not in leading
    return is_known and g.shape(m.value) == (*leading, 2 * int(pairs or 0))


def _joined(first: Pattern, second: Pattern) -> Pattern:
    stacked = op.Concat(_with_last_axis(first), _with_last_axis(second), axis=LAST_AXIS)
    # The Reshape's sizes may be measured from what it reshapes.
    neighbours = op.Reshape(stacked.shared(), ...).where(_merges_last_axes).named("neighbours")
    return op.Concat(first, second, axis=LAST_AXIS) | neighbours


_TURNED = _joined(op.Neg("second"), capture("first"))
_BY_FEATURE = op.Add(op.Mul("x", "cos"), op.Mul(_TURNED, "sin"))
_NEW_FIRST = op.Sub(op.Mul("first", "cos"), op.Mul("second", "sin")).named("by pair")
_NEW_SECOND = op.Add(op.Mul("second", "cos"), op.Mul("first", "sin"))
_NOT_PAIRS = "the slices are not known to be the two halves, or the pairs, of the last axis"
_WHOLE = (_BY_FEATURE | _joined(_NEW_FIRST, _NEW_SECOND)).where(_paired, _NOT_PAIRS)


def _with_the_rest(g: Builder, m: Match) -> Value | None:
    """The tensor whose leading features are turned, if "rest" is all of its others."""
    if not (turned := _paired(g, m)) or not (leading := _part(turned)):
        return None
    x, count = leading[0], len(leading[1])
    rest = (x, range(count, int(g.dim(x, -1) or 0)))
    return x if leading[1] == range(count) and _part(m["rest"]) == rest else None


_PARTIAL = (
    op.Concat(_WHOLE, "rest", axis=LAST_AXIS)
    | op.Concat(_NEW_FIRST, _NEW_SECOND, "rest", axis=LAST_AXIS)
).where(_with_the_rest)


def _is_part_of_a_head(g: Builder, value: Value) -> bool:
    """Then the match ends at a later node, which has not been visited yet."""
    readers = [use.node for use in value.uses()]
    readers += [use.node for each in readers if is_no_op(each) for use in each.outputs[0].uses()]
    return any(_PARTIAL.match(g, each.outputs[0]) for each in readers if each.op_type == "Concat")


def _spelled_out(g: Builder, m: Match) -> CanonicalNode:
    x = _with_the_rest(g, m) if "rest" in m else _paired(g, m)
    layout = {"interleaved": "neighbours" in m, "by_pair": "by pair" in m}
    if any(g.dim(m[name], -1) != g.dim(m.get("x") or m["first"], -1) for name in ("cos", "sin")):
        raise Decline("cos and sin are not known to have a column for each feature")
    return CanonicalNode([x, m["cos"], m["sin"]], layout, m.nodes)


def _read_op(g: Builder, node: ir.Node) -> CanonicalNode:
    if node.domain:
        x, given, cos, sin = operands(node, 4)
        positions: Value | None = given
    else:
        (x, cos, sin), positions = operands(node, 3), (*node.inputs, None)[3]
    get, pairs = node.attributes.get_int, g.dim(cos, -1)
    turned = get("rotary_embedding_dim") or g.dim(x, -1)
    if g.rank(x) != 4 or not isinstance(pairs, int) or turned != 2 * pairs:
        raise Decline(f"{describe(node)} is not known to have rank 4 and an angle for each pair")
    if get("is_packed_batching") or node.attributes.get_float("scale", 1) != 1:
        raise Decline(f"{describe(node)} is packed or scaled")
    if positions is not None:
        if g.rank(positions) != 2 or g.dim(positions, 1) != g.dim(x, 2):
            raise Decline(f"{describe(node)} is not known to have a position for each token")
        cos, sin = g.Gather(cos, positions), g.Gather(sin, positions)
    tables = [g.Unsqueeze(table, [1]) for table in (cos, sin)]
    layout = {"interleaved": bool(get("interleaved")), "by_pair": True}
    return CanonicalNode([x, *tables], layout, [node])


def _makers(node: ir.Node, *ops: str) -> list[ir.Node]:
    sources = (look_through(each, is_no_op) for each in node.inputs if each)
    return [maker for each in sources if (maker := made_by(each, *ops))]


def _reads_a_concat(node: ir.Node) -> bool:
    return any(_makers(each, "Concat") for each in (node, *_makers(node, "Reshape")))


def _may_end(node: ir.Node) -> bool:
    """Quicker than a search, and it keeps any sum of products from being a near miss."""
    if node.op_type == "Add":
        return any(map(_reads_a_concat, _makers(node, "Mul")))
    return bool(_makers(node, "Add", "Concat", "Reshape", "Sub"))


def _read_any(g: Builder, node: ir.Node) -> CanonicalNode | None:
    if node.op_type == "RotaryEmbedding":
        return _read_op(g, node)
    if not _may_end(node):
        return None
    result = node.outputs[0]
    m = _PARTIAL.match(g, result) if node.op_type == "Concat" else None
    # Half of the spelling that ends in a Concat is ordinary arithmetic, so that is no near miss.
    m = m or (_WHOLE.match_or_decline if node.op_type == "Add" else _WHOLE.match)(g, result)
    return _spelled_out(g, m) if m and not _is_part_of_a_head(g, result) else None


def _read_halves(g: Builder, node: ir.Node) -> CanonicalNode | None:
    if node.op_type == "Add":
        m = _WHOLE.match_or_decline(g, node.outputs[0]) if _may_end(node) else None
        if m is None or "neighbours" in m:
            return None
        return CanonicalNode([m["x"], m["cos"], m["sin"]], {}, m.nodes)
    found = _read_op(g, node)
    x, *by_pair = filter(None, found.inputs)
    tables = [g.Concat(table, table, axis=3) for table in by_pair]
    if found.attributes["interleaved"] or g.dim(tables[0], -1) != g.dim(x, -1):
        raise Decline(f"{describe(node)} is interleaved, or does not turn whole heads")
    return CanonicalNode([x, *tables], {}, [node])


# `x * cos + concat(-second half of x, first half of x) * sin`.
rotary = CanonicalOp("Rotary", ("Add", *_ROTARY_OPS), (), _read_halves)
# Also of neighbouring features, with an angle for each pair, or of a head's leading features.
any_rotary = CanonicalOp(
    "Rotary", ("Add", "Concat", "Reshape", *_ROTARY_OPS), ("interleaved", "by_pair"), _read_any
)

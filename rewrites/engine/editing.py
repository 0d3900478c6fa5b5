"""Checking what a rule or a pass wrote, and putting it in the place of what it replaces."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.graph.facts import is_tensor, shape_of
from opwright.graph.removal import is_read, remove_unread
from opwright.graph.schemas import type_text
from opwright.models.graphs import op_name, subgraphs
from opwright.rewrites.engine.rule import Site

RULE_KEY = "opwright.rule"


def replace(
    g: Site, node: ir.Node, results: Sequence[ir.Value | None], rule_name: str
) -> list[ir.Node]:
    """Commit the builder's nodes and return those that are kept. Declines before any change."""
    if len(results) != len(node.outputs):
        raise Decline(f"it would give {len(results)} outputs for {len(node.outputs)}")
    pairs = [(old, new) for old, new in zip(node.outputs, results, strict=True) if is_read(old)]
    graph = node.graph
    assert graph is not None
    _redirect_readers(g, graph, pairs, rule_name)
    graph.insert_before(node, g.nodes)
    remove_unread([node, *g.nodes])
    return [written for written in g.nodes if written.graph is not None]


def replace_values(
    g: Site, graph: ir.Graph, replacements: Mapping[ir.Value, ir.Value], pass_name: str
) -> None:
    """As `replace`, for values anywhere in the graph."""
    _redirect_readers(g, graph, list(replacements.items()), pass_name)
    graph.extend(g.nodes)
    remove_unread([*filter(None, (old.producer() for old in replacements)), *g.nodes])
    graph.sort()


def _redirect_readers(
    g: Site, graph: ir.Graph, pairs: Sequence[tuple[ir.Value, ir.Value | None]], rule_name: str
) -> None:
    checked, written = [(old, _checked(old, new)) for old, new in pairs], set(g.nodes)
    for weight in filter(is_read, g.initializers):
        g.facts.model.graph.register_initializer(weight)
    for old, new in checked:
        is_here = new.producer() in written or new.graph is graph
        is_fresh = is_here and new in g.facts.unnamed and not new.is_graph_output()
        if not is_fresh and old.is_graph_output():  # an output must keep its name
            new, is_fresh = g.emit("", "Identity", [new], [], 1)[0], True
        if is_fresh:
            g.facts.hand_over(old, new)
            _keep_what_was_known(old, new)
            producer, replaced = new.producer(), old.producer()
            assert producer is not None and replaced is not None
            producer.metadata_props.update(replaced.metadata_props | {RULE_KEY: rule_name})
        if (old.type, old.shape, old.const_value) != (new.type, new.shape, new.const_value):
            g.facts.reconsider_readers(old)
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def _checked(old: ir.Value, new: ir.Value | None) -> ir.Value:
    if new is None:
        raise Decline(f"its output {old.name!r} is read, and the rule cannot give it")
    if not isinstance(new, ir.Value):
        raise TypeError(f"a rule must return values of the graph, not {type(new).__name__}")
    if old.type and new.type and old.type != new.type:
        raise Decline(
            f"{old.name!r} would be {type_text(new.type)} instead of {type_text(old.type)}"
        )
    before, after = shape_of(old), shape_of(new)
    if before is not None and after is not None:
        sizes = [pair for pair in zip(before, after, strict=False) if set(map(type, pair)) == {int}]
        if len(before) != len(after) or any(left != right for left, right in sizes):
            raise Decline(f"{old.name!r} would have shape {list(after)} instead of {list(before)}")
    return new


def _keep_what_was_known(old: ir.Value, new: ir.Value) -> None:
    new.type = new.type or old.type
    if old.shape is None or not is_tensor(new):
        return
    if new.shape is None:
        new.shape = old.shape
    elif not _is_foreign(old.producer()):  # only the rank of a foreign node's output is known
        dims = zip(old.shape, new.shape, strict=True)
        new.shape = ir.Shape(
            [after if isinstance(after, int) else before for before, after in dims]
        )


def _is_foreign(node: ir.Node | None) -> bool:
    return node is None or "::" in op_name(node) or bool(subgraphs(node))

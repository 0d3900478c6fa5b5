"""Putting a rule's nodes in the place of the one that they replace."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from opwright.models.graphs import nested_graphs, op_name, subgraphs
from opwright.ops.graph.builder import Builder, Decline
from opwright.ops.graph.facts import is_tensor, shape_of
from opwright.ops.graph.schemas import type_text

RULE_KEY = "opwright.rule"


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def replace(
    g: Builder, node: ir.Node, results: Sequence[ir.Value | None], rule_name: str
) -> list[ir.Node]:
    """Commit the builder's nodes and return those that are kept. Declines before any change."""
    if len(results) != len(node.outputs):
        raise Decline(f"it would give {len(results)} outputs for {len(node.outputs)}")
    pairs = [(old, new) for old, new in zip(node.outputs, results, strict=True) if is_read(old)]
    checked = [(old, _checked(old, new)) for old, new in pairs]
    graph, written = node.graph, set(g.nodes)
    assert graph is not None
    for old, new in checked:
        is_here = new.producer() in written or new.graph is graph
        is_fresh = is_here and new in g.facts.unnamed and not new.is_graph_output()
        if not is_fresh and old.is_graph_output():  # its name is public, and `new` has its own
            new, is_fresh = g.emit("", "Identity", [new], [], 1)[0], True
        if is_fresh:
            g.facts.hand_over(old, new)
            _keep_what_was_known(old, new)
            producer = new.producer()
            assert producer is not None
            producer.metadata_props.update(node.metadata_props | {RULE_KEY: rule_name})
        if (old.type, old.shape, old.const_value) != (new.type, new.shape, new.const_value):
            g.facts.reconsider_readers(old)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.insert_before(node, g.nodes)
    remove_unread([node, *g.nodes])
    return [written_node for written_node in g.nodes if written_node.graph is not None]


def _checked(old: ir.Value, new: ir.Value | None) -> ir.Value:
    if new is None:
        raise Decline(f"its output {old.name!r} is read, and the rule cannot give it")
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
    elif not _is_foreign(old.producer()):  # of which only a rank was known
        dims = zip(old.shape, new.shape, strict=True)
        new.shape = ir.Shape(
            [after if isinstance(after, int) else before for before, after in dims]
        )


def _is_foreign(node: ir.Node | None) -> bool:
    return node is None or "::" in op_name(node) or bool(subgraphs(node))


def remove_unread(candidates: Iterable[ir.Node]) -> None:
    """Remove the candidates that nothing reads, and whatever only they were reading."""
    pending = list(candidates)
    while pending:
        node = pending.pop()
        if node.graph is None or any(map(is_read, node.outputs)):
            continue
        node.graph.remove(node)
        for value in detach(node):
            if (producer := value.producer()) is not None:
                pending.append(producer)
            elif value.is_initializer() and not is_read(value) and not value.is_graph_input():
                assert value.graph is not None
                del value.graph.initializers[value.name or ""]


def detach(node: ir.Node) -> list[ir.Value]:
    """Stop a node and its subgraphs from counting as readers, and return what they read."""
    inner = [each for body in subgraphs(node) for graph in nested_graphs(body) for each in graph]
    released: dict[ir.Value, None] = {}
    for reader in (node, *inner):
        for position, value in enumerate(reader.inputs):
            if value is not None:
                released[value] = None
                value._remove_usage(reader, position)
        # `replace_input_with` copies all the inputs for each one, which is slow for a long list.
        reader._inputs = (None,) * len(reader.inputs)
    for reader in inner:  # so that nothing is reported about them
        assert reader.graph is not None
        reader.graph.remove(reader)
    return list(released)


def discard(nodes: Iterable[ir.Node]) -> None:
    """Forget nodes that never entered the model."""
    for node in nodes:
        detach(node)

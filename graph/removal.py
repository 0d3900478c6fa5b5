"""Taking nodes out of a graph."""

from collections.abc import Iterable

import onnx_ir as ir

from opwright.models.graphs import nested_graphs, subgraphs


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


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

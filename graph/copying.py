"""Copying the body of a function, a branch or a loop to another place, under fresh names."""

from collections.abc import Callable, Mapping

import onnx_ir as ir

from opwright.graph.facts import Facts
from opwright.models.interpreter import bind_attributes


class Copier:
    def __init__(
        self, facts: Facts, arguments: dict[ir.Value, ir.Value | None], bound: Mapping[str, ir.Attr]
    ) -> None:
        self._facts = facts
        self._copies = arguments
        self._bound = bound

    def copy_nodes(self, graph: ir.Graph, add: Callable[[ir.Node], None]) -> list[ir.Value]:
        """Hand a copy of each node to `add`, and return the copies of the graph's outputs."""
        for value in graph.initializers.values():
            if value not in self._copies and value.const_value is not None:
                stored = [ir.AttrTensor("value", value.const_value)]
                name = self._facts.fresh_name("Constant")
                add(ir.Node("", "Constant", [], stored, outputs=[self._fresh(value)], name=name))
        for node in graph:
            attributes = [
                ir.AttrGraph(each.name, self._copy_graph(each.value))
                if each.type == ir.AttributeType.GRAPH
                else each
                for each in bind_attributes(node, self._bound)
            ]
            copy = ir.Node(
                node.domain,
                node.op_type,
                [value and self._copies.get(value, value) for value in node.inputs],
                attributes,
                overload=node.overload,
                outputs=[self._fresh(value) for value in node.outputs],
                name=self._facts.fresh_name(node.name or node.op_type),
                doc_string=node.doc_string,
                metadata_props=dict(node.metadata_props),
            )
            add(copy)
        return [self._copies.get(value) or value for value in graph.outputs]

    def _copy_graph(self, graph: ir.Graph) -> ir.Graph:
        inputs = [self._fresh(value) for value in graph.inputs]
        nodes: list[ir.Node] = []
        outputs = self.copy_nodes(graph, nodes.append)
        for original, copy in zip(
            (*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True
        ):
            copy.type, copy.shape = self._facts.declared_type_and_shape(original)
        return ir.Graph(inputs, outputs, nodes=nodes, name=graph.name)

    def _fresh(self, value: ir.Value) -> ir.Value:
        copy = ir.Value(name=value.name and self._facts.fresh_name(value.name))
        self._copies[value] = copy
        return copy

"""Putting Casts around a node."""

import functools

import onnx_ir as ir

from opwright.graph.facts import Facts


class Caster:
    def __init__(self, model: ir.Model) -> None:
        self._model = model

    def cast_input(self, node: ir.Node, place: int, dtype: ir.DataType) -> ir.Value:
        assert node.graph is not None
        cast = self._cast(node.inputs[place], dtype)
        node.graph.insert_before(node, cast)
        node.replace_input_with(place, cast.outputs[0])
        return cast.outputs[0]

    def cast_output(self, node: ir.Node, dtype: ir.DataType) -> ir.Value:
        """The Cast's result takes over the name, the annotation and the readers."""
        assert node.graph is not None
        cast = self._cast(None, dtype)
        old, new = node.outputs[0], cast.outputs[0]
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        cast.replace_input_with(0, old)
        old.name, new.name = new.name, old.name
        old.type, new.type, new.shape = None, old.type, old.shape
        node.graph.insert_after(node, cast)
        return new

    def _cast(self, value: ir.Value | None, dtype: ir.DataType) -> ir.Node:
        name = self._names.fresh_name("repair#Cast")
        attributes, result = [ir.AttrInt64("to", int(dtype))], ir.Value(name=f"{name}:0")
        return ir.Node("", "Cast", [value], attributes, outputs=[result], name=name)

    @functools.cached_property
    def _names(self) -> Facts:
        return Facts(self._model.clone())

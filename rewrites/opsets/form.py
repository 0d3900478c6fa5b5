"""A node's op, inputs and attributes, as they are carried from one opset to the next."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, ValueLike


class Form:
    def __init__(self, node: ir.Node) -> None:
        self.node = node
        self.op_type = node.op_type
        self.inputs: list[ValueLike] = list(node.inputs)
        """Values, arrays that will become constants, and None for absent inputs."""
        self.attributes: dict[str, Any] = {
            name: attribute.value for name, attribute in node.attributes.items()
        }

    def input(self, position: int) -> ValueLike:
        return self.inputs[position] if position < len(self.inputs) else None

    def set_input(self, position: int, given: ValueLike) -> None:
        self.inputs += [None] * (position + 1 - len(self.inputs))
        self.inputs[position] = given

    def known(self, g: Builder, position: int) -> Any:
        """An input as Python numbers, or None if it is absent. Declines if it is not constant."""
        given = self.input(position)
        if isinstance(given, np.ndarray):
            return given.tolist()
        return None if given is None else g.known(given)

    def become(self, op_type: str, *inputs: ValueLike, **attributes: Any) -> None:
        self.op_type, self.inputs, self.attributes = op_type, list(inputs), attributes

    def refuse(self, attribute: str, *values: object) -> None:
        if self.attributes.get(attribute) in values:
            raise Decline(f"its {attribute} is {self.attributes[attribute]}")


Step: TypeAlias = Callable[[Builder, Form], None]


class Steps:
    """What to do to a form that crosses the opset in which its op changed."""

    def __init__(self) -> None:
        self._steps: dict[tuple[str, int], list[Step]] = defaultdict(list)

    def at(self, opset: int, *op_types: str) -> Callable[[Step], Step]:
        def add(step: Step) -> Step:
            for op_type in op_types:
                self._steps[op_type, opset].append(step)
            return step

        return add

    def cross(self, g: Builder, form: Form, opset: int) -> None:
        for step in self._steps.get((form.op_type, opset), ()):
            step(g, form)

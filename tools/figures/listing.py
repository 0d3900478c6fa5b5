"""The standard nodes that an example lowers to, as text."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from opwright import pipeline
from opwright.graph.sample_models import sample_model
from opwright.models.dtypes import UINT8, Array
from opwright.models.errors import IllegalModelError
from opwright.models.graphs import to_array
from opwright.ops.shapes import END
from opwright.tools.figures.examples import Example
from opwright.tools.figures.figure import output_names

_LONGEST_LITERAL = 16


def listing_of(example: Example, dynamic: bool) -> str:
    """Scalar inputs, cuts and packed weights are constants, as they are in most models."""
    op, sample = example.op, example.sample
    if op.decompose is None:
        return f"{op.name} has no decomposition, so it runs only with its kernel."
    constants = [each.name for each in op.inputs if each.is_scalar or each.name == "cuts"]
    constants += [each.name for each in op.inputs if (each.name, each.type) == ("weights", UINT8)]
    model, _ = sample_model(op, sample, dynamic=dynamic, constants=constants)
    try:
        graph = pipeline.rewrite(model, verify=False).model.graph
    except IllegalModelError as error:
        return str(error)
    names = dict(zip(graph.outputs, output_names(example), strict=False))
    return "\n".join(_Lister(names).lines(graph))


class _Lister:
    def __init__(self, names: dict[ir.Value, str]) -> None:
        self._names = names
        self._counts: Counter[str] = Counter()

    def lines(self, graph: ir.Graph) -> Iterator[str]:
        for node in graph:
            if node.op_type == "Constant" and not node.outputs[0].is_graph_output():
                continue
            bodies = {
                k: a.value for k, a in node.attributes.items() if a.type == ir.AttributeType.GRAPH
            }
            arguments = [self._operand(value) for value in node.inputs]
            arguments += [_attribute(a) for k, a in node.attributes.items() if k not in bodies]
            results = ", ".join(self._name(value, node.op_type) for value in node.outputs)
            yield f"{results} = {node.op_type}({', '.join(arguments)})"
            for label, body in bodies.items():
                yield f"  {label}({', '.join(self._name(each, 'input') for each in body.inputs)}):"
                yield from (f"    {line}" for line in self.lines(body))
                yield f"    return {', '.join(map(self._operand, body.outputs))}"

    def _name(self, value: ir.Value, hint: str) -> str:
        if value not in self._names:
            self._counts[hint] += 1
            self._names[value] = f"{hint.lower()}{self._counts[hint]}"
        return self._names[value]

    def _operand(self, value: ir.Value | None) -> str:
        if value is None:
            return "None"
        if (tensor := ir.convenience.get_const_tensor(value)) is not None:
            return _literal(to_array(tensor))
        return self._names.get(value, value.name or "")


def _attribute(attribute: ir.Attr) -> str:
    if attribute.type == ir.AttributeType.TENSOR:
        return f"{attribute.name}={_literal(to_array(attribute.value))}"
    if attribute.name == "to":
        return f"to={ir.DataType(attribute.value).name}"
    value = attribute.value
    return f"{attribute.name}={list(value) if isinstance(value, tuple) else value!r}"


def _literal(array: Array) -> str:
    if array.size > _LONGEST_LITERAL:
        return f"constant{list(array.shape)}"
    if array.ndim:
        return f"[{', '.join(_literal(np.asarray(item)) for item in array)}]"
    item = array.item()
    return "END" if item == END else f"{item:g}" if isinstance(item, float) else repr(item)

"""Moving a model to another opset, node by node, with ONNX's own adapters."""

import onnx
import onnx.version_converter
import onnx_ir as ir

from opwright.models.errors import IllegalModelError
from opwright.models.graphs import describe, nested_graphs, subgraphs
from opwright.models.interpreter import call_attributes
from opwright.ops import catalog
from opwright.ops.graph import schemas
from opwright.ops.graph.builder import Builder, Decline
from opwright.ops.graph.facts import Facts, constant_of
from opwright.rewrites import editing

RULE_NAME = "convert-opset"


def convert(facts: Facts, opset: int) -> int:
    """Give the model this opset, and return how many nodes had to change.

    ONNX's converter gives up on a whole model at one foreign node, so it is shown one at a time.
    """
    model, source = facts.model, facts.opset
    _prepare(facts, model.graph, None)
    model.opset_imports[""] = opset
    changed = 0
    for node in [node for graph in nested_graphs(model.graph) for node in graph]:
        before, after = (schemas.find(node.op_type, version) for version in (source, opset))
        if node.domain or node.graph is None or before is None:
            continue
        if after is not None and (before.since_version == after.since_version or subgraphs(node)):
            continue
        g = Builder(facts, node.outputs[0].name or node.op_type)
        try:
            converted = _converted(node, source, opset)
            if not _is_same(node, converted):
                editing.replace(g, node, g.inline(converted, _present_inputs(node)), RULE_NAME)
                changed += 1
        except Decline as reason:
            message = f"{describe(node)} cannot move from opset {source} to {opset}: {reason}"
            raise IllegalModelError(message) from reason
    return changed


def _prepare(facts: Facts, graph: ir.Graph, owner: ir.Node | None) -> None:
    """Infer every type, and inline functions, whose bodies are written at the old opset."""
    facts.enter(graph, owner)
    pending = list(graph)[::-1]
    while pending:
        node = pending.pop()
        for body in subgraphs(node):
            _prepare(facts, body, node)
        facts.infer(node)
        function = facts.model.functions.get(node.op_identifier())
        if function is not None and not catalog.find(node.domain, node.op_type):
            g = Builder(facts, node.op_type)
            results = g.inline(function.graph, node.inputs, call_attributes(node, function))
            pending += editing.replace(g, node, results[: len(node.outputs)], RULE_NAME)[::-1]


def _present_inputs(node: ir.Node) -> list[ir.Value]:
    return list(dict.fromkeys(value for value in node.inputs if value is not None))


def _converted(node: ir.Node, source: int, opset: int) -> ir.Graph:
    def declare(value: ir.Value) -> onnx.ValueInfoProto:
        return ir.serde.serialize_value(
            ir.Value(name=value.name, type=value.type, shape=value.shape)
        )

    inputs = _present_inputs(node)
    constants = [
        onnx.numpy_helper.from_array(array, value.name)
        for value in inputs
        if opset < source and (array := constant_of(value)) is not None
    ]
    outputs = [declare(value) for value in node.outputs if value.name]
    graph = onnx.helper.make_graph(
        [ir.serde.serialize_node(node)], "node", list(map(declare, inputs)), outputs, constants
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", source)])
    try:
        result = ir.serde.deserialize_graph(
            onnx.version_converter.convert_version(model, opset).graph
        )
    except Exception as error:  # RuntimeError, ConvertError or InferenceError
        raise Decline(str(error).rpartition("failed: ")[2]) from error
    return _with_interface(result, inputs, node)


def _with_interface(graph: ir.Graph, inputs: list[ir.Value], node: ir.Node) -> ir.Graph:
    """Adapters drop the inputs that they turn into attributes, and absent outputs have no place."""
    by_name = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    graph.inputs[:] = [by_name.get(value.name) or ir.Value(name=value.name) for value in inputs]
    graph.outputs[:] = [by_name.get(value.name) or graph.outputs[0] for value in node.outputs]
    return graph


def _is_same(node: ir.Node, converted: ir.Graph) -> bool:
    if len(converted) != 1:
        return False
    before, after = (ir.serde.serialize_node(each) for each in (node, converted[0]))
    fields = ("op_type", "input", "attribute")
    return all(getattr(before, name) == getattr(after, name) for name in fields)

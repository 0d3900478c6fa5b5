"""Storing each custom node's decomposition in the model, as the function that the node calls.

A decomposition depends on dtypes and output counts, so one op has several bodies, which ONNX tells
apart by overload. onnxruntime runs the kernel if one is registered, and the body otherwise.
"""

import hashlib

import onnx_ir as ir

from opwright.models.graphs import nested_graphs
from opwright.ops import catalog
from opwright.ops.graph.builder import Builder, Decline
from opwright.ops.graph.facts import constant_of, shape_of
from opwright.ops.record import Op
from opwright.rewrites import editing
from opwright.rewrites.driver import Driver
from opwright.rewrites.lower.decompose import decomposition_of
from opwright.rewrites.rule import Stage

FIRST_IR_WITH_OVERLOADS = 10


def embed_decompositions(driver: Driver) -> dict[ir.Node, str]:
    """`driver` is for a target without kernels. Returns the nodes for which this fails, and why."""
    model = driver.facts.model
    overloads: dict[str, str] = {}
    failures: dict[ir.Node, str] = {}
    for node in [node for graph in nested_graphs(model.graph) for node in graph]:
        op = catalog.find(node.domain, node.op_type)
        if op is None or op.decompose is None:
            continue
        key = _all_that_a_decomposition_sees(node)
        try:
            if key not in overloads:
                function = _function(driver, node, op)
                model.functions[function.identifier()] = function
                overloads[key] = function.overload
            node.overload = overloads[key]
        except Decline as reason:
            failures[node] = f"its decomposition cannot be stored: {reason}"
    if overloads and model.ir_version < FIRST_IR_WITH_OVERLOADS:
        if model.ir_version < 4:  # where these are constants, and would now become inputs
            inputs = model.graph.inputs
            inputs[:] = [value for value in inputs if not value.is_initializer()]
        model.ir_version = FIRST_IR_WITH_OVERLOADS
    return failures


def _all_that_a_decomposition_sees(node: ir.Node) -> str:
    def known(value: ir.Value) -> object:
        constant = constant_of(value)
        return value.type, shape_of(value), None if constant is None else constant.tolist()

    inputs = [value and known(value) for value in node.inputs]
    return repr((node.domain, node.op_type, inputs, [*node.attributes.values()], len(node.outputs)))


def _function(driver: Driver, node: ir.Node, op: Op) -> ir.Function:
    facts = driver.facts
    parameters = [ir.Value(name=operand.name) for operand in op.inputs[: len(node.inputs)]]
    for argument, parameter in zip(node.inputs, parameters, strict=True):
        if argument is not None:
            facts.copy(argument, parameter)
    given = [
        argument and parameter for argument, parameter in zip(node.inputs, parameters, strict=True)
    ]
    g = Builder(facts, op.name)
    results = decomposition_of(g, node, op, given)
    written = set(g.nodes)
    outputs: list[ir.Value] = []
    for result in results:
        is_own = result.producer() in written and result not in outputs
        outputs.append(result if is_own else g.Identity(result))
    body = ir.Graph(parameters, outputs, nodes=g.nodes, opset_imports={"": facts.opset})
    editing.remove_unread(g.nodes)
    driver.run(body, Stage.LOWER)
    for inner, objection in driver.log.illegal.items():
        if inner.graph is body:
            raise Decline(objection)
    attributes = [ir.Attr(name, attr.type, None) for name, attr in node.attributes.items()]
    return _named_by_content(ir.Function(op.domain, op.name, graph=body, attributes=attributes))


def _named_by_content(function: ir.Function) -> ir.Function:
    """A copy without inferred types or generated names, so that equal bodies are stored once."""
    nodes = [node for graph in nested_graphs(function.graph) for node in graph]
    for number, node in enumerate(nodes):
        # A node that is not named after its op is named after the error that it raises.
        label = node.op_type if "#" in (node.name or "#") else (node.name or "").rpartition("_")[0]
        node.name = f"{label}_{number}"
        node.metadata_props.clear()
        for index, value in enumerate(node.outputs):
            value.name = f"t{number}_{index}"
            value.metadata_props.clear()
        if "value" in node.attributes and node.op_type == "Constant":
            node.attributes["value"].as_tensor().name = ""
    proto = ir.serde.serialize_function(function, create_value_info=False)
    proto.overload = hashlib.sha256(proto.SerializeToString()).hexdigest()[:12]
    return ir.serde.deserialize_function(proto)

"""Storing each custom node's decomposition in the model, as the function that the node calls.

A decomposition depends on dtypes and output counts, so one op has several bodies, and each gets a
name of its own. onnxruntime runs the kernel if one is registered, and the body otherwise.
"""

from collections import defaultdict

import onnx
import onnx_ir as ir

from opwright.graph import removal
from opwright.graph.builder import Builder, Decline
from opwright.graph.facts import constant_of, shape_of
from opwright.models.graphs import nested_graphs
from opwright.ops import catalog
from opwright.ops.body_names import body_name, kernel_names
from opwright.ops.record import Op
from opwright.rewrites.engine.driver import Driver
from opwright.rewrites.engine.log import Log
from opwright.rewrites.engine.rule import Stage
from opwright.rewrites.lower.decompose import decomposition_of
from opwright.rewrites.targets.every_onnxruntime import BODY_TARGET

STEP_NAME = "store-decompositions"


def forget(driver: Driver) -> None:
    """Give each custom node its op's own name, which is the one that rules look for."""
    model = driver.facts.model
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for op, nodes in _nodes_by_op(graph).items():
            for node in nodes:
                node.op_type, node.overload = op.name, ""
    for key in list(model.functions):
        if (known := catalog.find(*key[:2])) and known.decompose:
            del model.functions[key]


def store(driver: Driver) -> None:
    """A node whose decomposition cannot be stored goes into the log as illegal."""
    model, log = driver.facts.model, driver.log
    without_kernels = Driver(driver.facts, BODY_TARGET, driver.skipped)
    for op, nodes in _nodes_by_op(model.graph).items():
        bodies, with_kernels = _bodies(without_kernels, op, nodes, log), kernel_names(op)
        # The most used come first, because only so many names have kernels.
        bodies.sort(key=lambda body: -len(body[1]))
        for number, (function, callers) in enumerate(bodies, 1):
            function.name = body_name(op, number)
            model.functions[function.identifier()] = function
            for node in callers:
                node.op_type = function.name
                if function.name not in with_kernels:
                    log.declined.setdefault(node, {})[STEP_NAME] = (
                        f"it runs without its kernel: the model needs {len(bodies)} different "
                        f"bodies for {op.name}, and only {len(with_kernels) - 1} can have one"
                    )


def _nodes_by_op(graph: ir.Graph) -> dict[Op, list[ir.Node]]:
    """Those that have a decomposition."""
    nodes = defaultdict(list)
    for node in (node for each in nested_graphs(graph) for node in each):
        if (op := catalog.find(node.domain, node.op_type)) and op.decompose:
            nodes[op].append(node)
    return nodes


def _bodies(
    driver: Driver, op: Op, nodes: list[ir.Node], log: Log
) -> list[tuple[ir.Function, list[ir.Node]]]:
    """Each different body, with the nodes that call it."""
    alike: dict[str, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        alike[_all_that_a_decomposition_sees(node)].append(node)
    bodies: dict[bytes, tuple[ir.Function, list[ir.Node]]] = {}
    for group in alike.values():
        try:
            proto = _without_particulars(_function(driver, group[0], op))
        except Decline as reason:
            log.illegal |= dict.fromkeys(group, f"its decomposition cannot be stored: {reason}")
            continue
        if (content := proto.SerializeToString()) not in bodies:
            bodies[content] = ir.serde.deserialize_function(proto), []
        bodies[content][1].extend(group)
    return list(bodies.values())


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
    removal.remove_unread(g.nodes)
    driver.run(body, Stage.LOWER)
    for inner, objection in driver.log.illegal.items():
        if inner.graph is body:
            raise Decline(objection)
    for domain in sorted({each.domain for each in body.all_nodes()} - {""}):
        body.opset_imports[domain] = facts.model.opset_imports.get(domain, 1)
    attributes = [ir.Attr(name, attr.type, None) for name, attr in node.attributes.items()]
    return ir.Function(op.domain, op.name, graph=body, attributes=attributes)


def _without_particulars(function: ir.Function) -> onnx.FunctionProto:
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
    return ir.serde.serialize_function(function, create_value_info=False)

"""The repairs that are made on loading, since they need no types or shapes."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir
import onnx_ir.passes.common

from opwright.models.flaws import ONNXRUNTIME, OPENVINO, Flaw, and_more
from opwright.models.graphs import (
    all_graphs,
    all_nodes,
    describe,
    nested_graphs,
    subgraphs,
    to_tensor,
)
from opwright.models.inputs import fits


def sort_nodes(model: ir.Model) -> list[Flaw]:
    """Raises ValueError on a cycle."""
    early = [node for graph in all_graphs(model) for node in _too_early(graph)]
    if not early:
        return []
    ir.passes.common.TopologicalSortPass()(model)
    problem = f"{describe(early[0])}{and_more(early)} comes before a node that it reads"
    return [Flaw(problem, "the nodes are now in order", tolerated_by=ONNXRUNTIME + OPENVINO)]


def _too_early(graph: ir.Graph) -> list[ir.Node]:
    later, early = set(graph), []
    for node in graph:
        inner = (each for body in subgraphs(node) for part in nested_graphs(body) for each in part)
        read = (value for reader in (node, *inner) for value in reader.inputs if value is not None)
        if any(value.producer() in later for value in read):
            early.append(node)
        later.remove(node)
    return early


def rename_namesakes(model: ir.Model) -> list[Flaw]:
    """Of the nodes of one graph that share a name, the first keeps it."""
    shared = []
    for graph in all_graphs(model):
        names = [node.name for node in graph if node.name]
        if len(taken := set(names)) == len(names):
            continue
        seen, numbers = set(), itertools.count(1)
        for node in graph:
            if (name := node.name) and name in seen:
                shared.append(name)
                node.name = next(new for n in numbers if (new := f"{name}_{n}") not in taken)
                taken.add(node.name)
            seen.add(name)
    if not shared:
        return []
    problem = f"the node name {shared[0]!r}{and_more(set(shared))} is a duplicate"
    return [Flaw(problem, "each node now has a name of its own", tolerated_by=OPENVINO)]


def relabel_weights(model: ir.Model) -> list[Flaw]:
    """Declare each weight as it is stored, unless its declaration is the model's interface."""
    problems = []
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is None or value.is_graph_input() or value.is_graph_output():
                continue
            if value.dtype not in (None, tensor.dtype) or not fits(tensor.shape.numpy(), value):
                problems.append(f"the weight {value.name!r}")
                value.type, value.shape = (
                    ir.TensorType(tensor.dtype),
                    ir.Shape(tensor.shape.numpy()),
                )
    if not problems:
        return []
    problem = f"{problems[0]}{and_more(problems)} is declared in another type or shape than it has"
    return [
        Flaw(problem, "it is now declared as it is stored", tolerated_by=ONNXRUNTIME + OPENVINO)
    ]


def forget_untyped_sequences(graph: onnx.GraphProto) -> None:
    """Leave out the type of a sequence that does not say what it holds, as PyTorch writes it."""
    for value in (*graph.input, *graph.value_info, *graph.output):
        if _is_vague(value.type):
            value.ClearField("type")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                forget_untyped_sequences(attribute.g)


def _is_vague(type_: onnx.TypeProto) -> bool:
    kind = type_.WhichOneof("value")
    if kind not in ("sequence_type", "optional_type"):
        return False
    inner = getattr(type_, kind).elem_type
    is_untyped = (
        inner.WhichOneof("value") in (None, "tensor_type") and not inner.tensor_type.elem_type
    )
    return is_untyped or _is_vague(inner)


def wrap_string_constants(model: ir.Model) -> None:
    """Make a tensor of a Constant's `value` that is bare text."""
    for node in all_nodes(model):
        attribute = node.attributes.get("value") if node.op_type == "Constant" else None
        if attribute is not None and attribute.type == ir.AttributeType.STRING:
            node.attributes.add(ir.AttrTensor("value", to_tensor(np.array(attribute.value))))

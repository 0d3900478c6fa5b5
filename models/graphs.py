"""Small questions about a graph that every layer asks."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.models.dtypes import Array, DType

RANDOM_OPS = frozenset(
    """Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike""".split()
)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [
        attribute.value
        for attribute in node.attributes.data.values()
        if attribute.type == ir.AttributeType.GRAPH and not attribute.is_ref()
    ]


def nested_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph`, then every graph inside it."""
    yield graph
    for node in graph:
        if node.attributes.data:  # the dict itself, which is much quicker to ask
            for subgraph in subgraphs(node):
                yield from nested_graphs(subgraph)


def all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    """The main graph, the bodies of functions, and every graph inside those."""
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        yield from nested_graphs(root)


def all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for graph in all_graphs(model):
        yield from graph


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """The tensors of initializers and of attributes."""
    for graph in all_graphs(model):
        for value in graph.initializers.values():
            if value.const_value is not None:
                yield value.const_value
        for node in graph:
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                    yield attribute.value


def required_inputs(graph: ir.Graph) -> list[ir.Value]:
    """The inputs that have no initializer to fall back on."""
    return [value for value in graph.inputs if not value.is_initializer()]


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def op_name(node: ir.Node) -> str:
    """The name by which users and rules know the node's op, however the exporter spelled it."""
    if node.op_type == "ATen" and "operator" in node.attributes:
        return f"aten::{str(node.attributes['operator'].value).removeprefix('aten::')}"
    if node.domain == "org.pytorch.aten":
        return f"aten::{node.op_type}"
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def describe(node: ir.Node) -> str:
    if node.name or not node.outputs:
        return f"{op_name(node)} node {node.name!r}"
    return f"the {op_name(node)} node that makes {node.outputs[0].name!r}"


def node_label(node: ir.Node) -> str:
    """Its name, or else its first output's."""
    return node.name or "".join(each.name or "" for each in node.outputs[:1])


def element_type(value: ir.Value | None) -> DType | None:
    """The dtype of a tensor, or of the tensors in a sequence."""
    return value.dtype.numpy() if value is not None and value.dtype else None


def to_array(tensor: ir.TensorProtocol) -> Array:
    if tensor.dtype == ir.DataType.STRING:
        texts = [text.decode() for text in tensor.string_data()]  # type: ignore[attr-defined]
        return np.array(texts, object).reshape(tensor.shape.numpy())
    return tensor.numpy()


def to_tensor(array: Array) -> ir.TensorProtocol:
    if array.dtype.kind in "OU":
        return ir.StringTensor([text.encode() for text in array.flat], shape=ir.Shape(array.shape))
    # A view of a mapped data file would keep the file from being closed when the model is saved.
    return ir.Tensor(np.require(array, requirements="O"))

"""Weights that an embedding table shares with the output head, in another shape."""

from collections.abc import Mapping

import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.matching import operands
from opwright.models.graphs import op_name
from opwright.ops.builtin.low_bit_linear.definition import LOW_BIT_LINEAR
from opwright.rewrites.engine.rule import Site, graph_pass
from opwright.rewrites.fuse.linear.weights import contents, stored
from opwright.rewrites.lower.reading import again


def _products_of(reshape: ir.Node) -> list[ir.Node]:
    """The other readers of its input, if each takes that as its weights."""
    weights, shape = operands(reshape, 2)
    if weights.const_value is None or weights.is_graph_input() or weights.is_graph_output():
        return []
    uses = [use for use in weights.uses() if use.node is not reshape]
    are_products = all(
        (op_name(node), position, node.graph) == (LOW_BIT_LINEAR.qualified_name, 1, reshape.graph)
        for node, position in uses
    )
    return [use.node for use in uses] if are_products and shape.const_value is not None else []


def _reshapes(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in graph if op_name(node) == "Reshape" and _products_of(node)]


@graph_pass(lambda graph: next(iter(_reshapes(graph)), None))
def store_tied_weights_reshaped(g: Site, start: ir.Node) -> Mapping[Value, Value]:
    """Store LowBitLinear's weights in their other reader's shape, so a session holds one copy."""
    replacements = {}
    for reshape in _reshapes(g.facts.model.graph):
        (old,), (table,) = operands(reshape, 1), reshape.outputs
        weights = replacements[table] = stored(g, contents(g, table), old, "reshaped")
        for node in _products_of(reshape):
            inputs = [node.inputs[0], weights, *node.inputs[2:]]
            (replacements[node.outputs[0]],) = again(g, node, inputs)
    return replacements

"""Reading and rearranging weights while rewriting.

onnxruntime could fold a Transpose or a Split as it loads, but it would keep both copies.
"""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.patterns import is_private
from opwright.models.dtypes import Array
from opwright.models.graphs import to_array
from opwright.models.interpreter import evaluate_node
from opwright.rewrites.engine.rule import Site


def contents(g: Site, value: Value) -> Array:
    """Of a constant, through the few nodes that may stand between it and the file's tensors."""
    if value.const_value is not None:
        return to_array(value.const_value)
    node = value.producer()
    assert node is not None
    inputs = [None if each is None else contents(g, each) for each in node.inputs]
    return np.asarray(evaluate_node(node, inputs, {"": g.opset})[node.outputs.index(value)])


def stored(g: Site, array: Array, like: Value, suffix: str) -> Value:
    name = g.facts.fresh_name(f"{(like.name or '').partition('#')[0]}#{suffix}")
    return g.initializer(ir.Tensor(np.array(array, order="C"), name=name))


def is_replaceable(value: Value) -> bool:
    """Whether the file would lose these weights once their one reader is gone."""
    return value.const_value is not None and is_private(value) and not value.is_graph_input()

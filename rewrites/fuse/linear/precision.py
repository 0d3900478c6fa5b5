"""Linear as Linear16, for --precision 16."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.constants import is_constant
from opwright.models.dtypes import Array
from opwright.models.graphs import attribute_values, to_array
from opwright.models.interpreter import evaluate_node
from opwright.ops.builtin.linear.definition import LINEAR
from opwright.ops.builtin.linear16.definition import LINEAR16, split_weights
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule


@rule(Stage.REDUCE_PRECISION, LINEAR)
def multiply_in_16_bits(g: Site, node: ir.Node) -> Replacement:
    """Let the Linear kernel round its operands to int16."""
    x, panels, bias, residual = LINEAR.padded(node.inputs)
    if panels is None or not is_constant(panels, g.facts):
        raise Decline("its weights are not constant")
    weights = _computed(g, panels)
    if weights.shape[1] % 2:
        raise Decline("its depth is odd, and int16 is multiplied in pairs")
    if not np.isfinite(weights).all():
        raise Decline("its weights hold a NaN or an infinity")
    parts = [
        g.initializer(ir.Tensor(array, name=g.facts.fresh_name(f"{node.outputs[0].name}#{name}")))
        for name, array in zip(("high", "low", "scales"), split_weights(weights), strict=True)
    ]
    return [g.call(LINEAR16, x, *parts, bias, residual, **attribute_values(node))]


def _computed(g: Site, value: Value) -> Array:
    """The contents of a constant, through the few nodes that cut weights into panels."""
    if value.const_value is not None:
        return to_array(value.const_value)
    node = value.producer()
    assert node is not None
    inputs = [None if each is None else _computed(g, each) for each in node.inputs]
    return np.asarray(evaluate_node(node, inputs, {"": g.opset})[node.outputs.index(value)])

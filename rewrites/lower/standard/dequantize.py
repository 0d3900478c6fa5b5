"""DequantizeLinear, for targets without its blocks, axes or small types."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import count_to, optional_inputs
from opwright.rewrites.opsets import older_opset_that_runs


@rule(Stage.LOWER, "DequantizeLinear")
def dequantize_as_arithmetic(g: Site, node: ir.Node) -> Replacement:
    """Dequantise with Cast, Sub and Mul. Constant integers under 8 bits are stored in 8."""
    x, scale = operands(node, 2)
    (zero,) = optional_inputs(node, 2, 3)
    if older_opset_that_runs(node, g.target, g.facts):
        return None  # which keeps the weights small and the model's QDQ pairs whole
    get = attribute_values(node).get
    axis, block = get("axis", 1), get("block_size", 0)
    if g.dtype(scale) not in dtypes.FLOATS:
        raise Decline(f"its scale is {g.dtype(scale)}")

    def for_each_weight(parameter: Value) -> Value:
        parameter = _as_float(g, parameter)
        if block:
            return g.Gather(parameter, g.Div(count_to(g, g.size(x, axis)), block), axis=axis)
        if g.shape(parameter) in ((), (1,)):
            return g.Reshape(parameter, np.zeros(0, np.int64))
        return g.Reshape(parameter, [-1, *[1] * (g.rank(x) - 1 - axis % g.rank(x))])

    weights = _as_float(g, x)
    if zero is not None:
        weights = g.Sub(weights, for_each_weight(zero))
    return g.cast(g.Mul(weights, for_each_weight(scale)), g.dtype(node.outputs[0]))


def _as_float(g: Site, value: Value) -> Value:
    tensor = value.const_value
    if tensor is not None and tensor.dtype.is_integer() and tensor.dtype.bitwidth < 8:
        value = g.const(tensor.numpy().astype(np.int8))
    return g.cast(value, dtypes.FLOAT32)

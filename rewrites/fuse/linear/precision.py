"""LinearLayer as LinearLayer16, for --precision 16."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.graph.constants import is_constant
from opwright.models.graphs import attribute_values
from opwright.ops.builtin.linear_layer.definition import LINEAR_LAYER
from opwright.ops.builtin.linear_layer16.definition import LINEAR_LAYER16, scales_of
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.linear.weights import contents, stored


@rule(Stage.REDUCE_PRECISION, LINEAR_LAYER)
def multiply_in_16_bits(g: Site, node: ir.Node) -> Replacement:
    """Let the LinearLayer kernel round its operands to int16."""
    x, weights, bias, residual, up, up_bias = LINEAR_LAYER.padded(node.inputs)
    matrices = [weights] if up is None else [weights, up]
    if not all(is_constant(each, g.facts) for each in matrices):
        raise Decline("its weights are not constant")
    scales = scales_of(*(contents(g, each) for each in matrices))
    if not np.isfinite(scales).all():
        raise Decline("its weights hold a NaN or an infinity")
    inputs = x, weights, stored(g, scales, weights, "scales"), bias, residual, up, up_bias
    return [g.call(LINEAR_LAYER16, *inputs, **attribute_values(node))]

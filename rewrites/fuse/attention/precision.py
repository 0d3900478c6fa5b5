"""MaskedAttention as MaskedAttention16, for --precision 16."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.masked_attention16.definition import MASKED_ATTENTION16
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule


@rule(Stage.REDUCE_PRECISION, MASKED_ATTENTION)
def attend_in_16_bits(g: Site, node: ir.Node) -> Replacement:
    """Let the MaskedAttention kernel round its operands to int16."""
    if g.dtype(operands(node, 1)[0]) != dtypes.FLOAT32:
        return None
    return [g.call(MASKED_ATTENTION16, *node.inputs, **attribute_values(node))]

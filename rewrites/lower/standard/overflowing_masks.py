"""Keeping a mask in float32 where float16 cannot hold it."""

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models.dtypes import FLOAT32
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.targets.overflowing_masks import SOFTMAX_OPS, data_inputs, overflowed_nodes


@rule(Stage.LOWER, *SOFTMAX_OPS, order=Order.FIRST)
def keep_mask_in_float32(g: Site, node: ir.Node) -> Replacement:
    """Compute from a mask that overflows in float16 to its Softmax in float32.

    A smaller constant would not do: it would not absorb the scores of a wholly masked row.
    """
    if not (overflowed := overflowed_nodes(node)):
        return None
    wide: dict[Value, Value] = {}
    for each in (*overflowed, node):
        read = {value: wide.get(value) or g.cast(value, FLOAT32) for value in data_inputs(each)}
        if each.op_type in ("Cast", "CastLike"):
            (result,) = read.values()
        else:
            inputs = [value and read.get(value, value) for value in each.inputs]
            (result,) = g.emit("", each.op_type, inputs, list(each.attributes.values()), 1)
        wide[each.outputs[0]] = result
    probe = g.Add(result, result).producer()
    if probe is not None and g.target.objection(probe, g.facts):
        raise Decline(f"{g.target.name} has no arithmetic in float32")
    return g.cast(result, g.dtype(operands(node, 1)[0]))

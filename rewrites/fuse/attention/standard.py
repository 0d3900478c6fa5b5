"""ONNX's own Attention op, as MaskedAttention."""

import functools
import math

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.attention.logits import Logits, with_boolean_bias
from opwright.rewrites.fuse.attention.operands import trace, without_repeated_heads
from opwright.rewrites.fuse.attention.products import attend
from opwright.rewrites.lower.reading import is_wanted, optional_inputs, outputs_for
from opwright.rewrites.lower.standard import attention as standard
from opwright.rewrites.opsets.attention import hides_at_lowest


@rule(Stage.FUSE, "Attention")
def fuse_standard_attention(g: Site, node: ir.Node) -> Replacement:
    """Run ONNX's Attention on the MaskedAttention kernel."""
    get = attribute_values(node).get
    types = {g.dtype(each) for each in operands(node, 3)}
    if is_wanted(node, 3):
        raise Decline("the scores are read by something else")
    if get("softcap", 0) > 0:
        raise Decline("the kernel has no soft cap")
    if len(types) > 1 or not types <= {*MASKED_ATTENTION.types["T"]}:
        raise Decline(f"there is no kernel for {' with '.join(sorted(map(str, types)))}")
    if get("softmax_precision") not in (None, ir.DataType.FLOAT, ir.DataType.from_numpy(*types)):
        raise Decline("the softmax is asked for in another precision")
    query, key, value = standard.operands_by_head(g, node)
    if (scale := get("scale")) is None:
        size = g.scalar(g.cast(g.size(query, 3), dtypes.FLOAT32))
        factor = (
            g.Div(1.0, g.Sqrt(size)) if g.constant(size) is None else g.const(g.known(size) ** -0.5)
        )
    else:
        factor = g.const(scale)
    logits = Logits(query, factor, g.const(-math.inf), fills="bias", zeroes="masked_rows")
    hidden = standard.hidden_by_position(g, node, query, key)
    if (mask := optional_inputs(node, 3, 4)[0]) is not None:
        mask = standard.mask_for_every_key(g, mask, key)
        invert = True
        if hides_at_lowest(node, g.opset):
            mask, invert = _without_lowest(g, mask, hidden)
        if g.dtype(mask) != dtypes.BOOL:
            logits = logits.but(bias=g.cast(mask, dtypes.FLOAT32))
        elif hidden:
            hidden.append(g.Not(mask) if invert else mask)
        else:
            logits = logits.but(mask=mask, invert=invert)
    if hidden:
        logits = logits.but(mask=functools.reduce(g.Or, hidden))
    queries = trace(g, query)
    keys, values = (
        without_repeated_heads(g, trace(g, each, takes_scale=each is not value), queries.dims(g)[1])
        for each in (key, value)
    )
    is_merged = g.rank(operands(node, 1)[0]) == 3
    output = attend(g, queries, keys, values, with_boolean_bias(g, logits), is_merged)
    return outputs_for(node, output, key, value)


def _without_lowest(g: Site, mask: Value, hidden: list[Value]) -> tuple[Value, bool]:
    """The mask with -inf for the lowest number, or a boolean mask, and whether to invert that."""
    choice = with_boolean_bias(g, Logits(mask, bias=g.cast(mask, dtypes.FLOAT32)))
    if choice.mask and not choice.bias and (fill := g.constant(choice.fill)) is not None:
        is_hiding = fill <= np.finfo(g.dtype(mask)).min
        return (choice.mask, choice.invert) if is_hiding else (mask, False)
    return standard.lowest_as_infinite(g, mask, hidden), False

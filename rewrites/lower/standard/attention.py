"""ONNX's Attention, in fewer nodes than the body in its schema."""

import functools
import math

import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.ops.graph.builder import Value
from opwright.rewrites.lower.standard import attention_core as core
from opwright.rewrites.lower.standard.reading import (
    add_if_present,
    is_wanted,
    optional_inputs,
    outputs_for,
)
from opwright.rewrites.matching import operands
from opwright.rewrites.rule import Replacement, Site, Stage, rule


@rule(Stage.LOWER, "Attention")
def attention_as_primitives(g: Site, node: ir.Node) -> Replacement:
    """Write Attention with MatMul and Softmax."""
    query, key, value = operands(node, 3)
    mask, past_key, past_value, lengths = optional_inputs(node, 3, 7)
    get, dtype = attribute_values(node).get, g.dtype(query)
    if is_wanted(node, 3) or dtype == dtypes.BFLOAT16 or g.dtype(value) != dtype:
        return None  # the schema's body has the outputs and the roundings of every step
    has_merged_heads = g.rank(query) == 3
    if has_merged_heads:
        query = core.split_heads(g, query, get("q_num_heads", 1))
        key, value = (core.split_heads(g, each, get("kv_num_heads", 1)) for each in (key, value))
    key, value = core.appended(g, past_key, key), core.appended(g, past_value, value)
    first = None if lengths is None else g.Sub(lengths, g.size(query, 2))
    at = core.query_positions(g, query, first if past_key is None else g.size(past_key, 2))
    keys = core.key_positions(g, key)
    behind = get("left_window_size", -1)
    ahead = 0 if get("is_causal") else get("right_window_size", -1)
    hidden = []
    if ahead >= 0:
        hidden.append(g.Greater(keys, g.Add(at, ahead) if ahead else at))
    if behind >= 0:
        hidden.append(g.Less(keys, g.Sub(at, behind)))
    if lengths is not None:
        hidden.append(g.Not(g.Less(keys, core.per_entry(g, lengths))))
    bias = core.penalty(g, functools.reduce(g.Or, hidden), dtype) if hidden else None
    precision = get("softmax_precision")
    output, _ = core.attend(
        g,
        query,
        key,
        value,
        add_if_present(g, bias, mask and _as_bias(g, mask, key)),
        scale=get("scale"),
        softcap=get("softcap", 0),
        may_hide_all_keys=mask is not None or lengths is not None or behind >= 0,
        softmax_type=ir.DataType(precision).numpy() if precision else None,
    )
    return outputs_for(
        node, core.merge_heads(g, output) if has_merged_heads else output, key, value
    )


def _as_bias(g: Site, mask: Value, key: Value) -> Value:
    """The keys beyond the end of a mask are hidden."""
    dtype = g.dtype(key)
    is_bool = g.dtype(mask) == dtypes.BOOL
    bias = core.penalty(g, g.Not(mask), dtype) if is_bool else g.cast(mask, dtype)
    if g.dim(mask, -1) is not None and g.dim(mask, -1) == g.dim(key, 2):
        return bias
    missing = g.Sub(g.size(key, 2), g.size(mask, -1))
    return g.Pad(bias, g.Concat([0] * (2 * g.rank(mask) - 1), missing, axis=0), -math.inf)

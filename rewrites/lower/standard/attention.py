"""ONNX's Attention, in fewer nodes than the body in its schema."""

import functools
import math

import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower import attention_core as core
from opwright.rewrites.lower.functions import expand_function
from opwright.rewrites.lower.reading import (
    is_wanted,
    optional_inputs,
    outputs_for,
)
from opwright.rewrites.opsets.attention import hides_at_lowest, is_lowest, with_infinite_lowest

_WEIGHTS_MODE = 3


@rule(Stage.LOWER, "Attention")
def attention_as_primitives(g: Site, node: ir.Node) -> Replacement:
    """Write Attention with MatMul and Softmax."""
    query, key, value = operands(node, 3)
    mask, _, _, lengths = optional_inputs(node, 3, 7)
    get, dtype = attribute_values(node).get, g.dtype(query)
    if is_wanted(node, 3) or dtype == dtypes.BFLOAT16 or g.dtype(value) != dtype:
        # The schema's body has the outputs and the roundings of every step.
        return _body_with_blind_rows(g, node) if hides_at_lowest(node, g.opset) else None
    has_merged_heads = g.rank(query) == 3
    query, key, value = operands_by_head(g, node)
    hidden = hidden_by_position(g, node, query, key)
    bias = None
    if mask is not None and g.dtype(mask) == dtypes.BOOL:
        hidden.append(g.Not(mask_for_every_key(g, mask, key)))
    elif mask is not None:
        bias = mask_for_every_key(g, mask, key)
        bias = lowest_as_infinite(g, bias, hidden) if hides_at_lowest(node, g.opset) else bias
        bias = g.cast(bias, dtype)
    if hidden:
        is_hidden = functools.reduce(g.Or, hidden)
        bias = g.Where(is_hidden, -math.inf, bias) if bias else core.penalty(g, is_hidden, dtype)
    precision, has_window = get("softmax_precision"), get("left_window_size", -1) >= 0
    output, _ = core.attend(
        g,
        query,
        key,
        value,
        bias,
        scale=get("scale"),
        softcap=get("softcap", 0),
        may_hide_all_keys=mask is not None or lengths is not None or has_window,
        softmax_type=ir.DataType(precision).numpy() if precision else None,
    )
    return outputs_for(
        node, core.merge_heads(g, output) if has_merged_heads else output, key, value
    )


def lowest_as_infinite(g: Site, mask: Value, hidden: list[Value]) -> Value:
    """The mask, with -inf throughout the rows that `hides_at_lowest` is about."""
    if g.dtype(mask) == dtypes.FLOAT32:
        return with_infinite_lowest(g, mask)
    return g.Where(_is_blind(g, mask, hidden), -math.inf, mask)


def _is_blind(g: Site, mask: Value, hidden: list[Value]) -> Value:
    is_unseen = functools.reduce(g.Or, hidden, is_lowest(g, mask))
    return g.Greater(g.ReduceMin(g.cast(is_unseen, dtypes.FLOAT32), [-1]), 0)


def _body_with_blind_rows(g: Site, node: ir.Node) -> Replacement:
    if not isinstance(expanded := expand_function.apply(g, node), list):
        return None
    results: list[Value] = list(expanded)
    query, key, _ = operands_by_head(g, node)
    mask = mask_for_every_key(g, operands(node, 4)[3], key)
    is_blind = _is_blind(g, mask, hidden_by_position(g, node, query, key))
    if g.rank(operands(node, 1)[0]) == 3:
        by_head = core.split_heads(g, results[0], attribute_values(node)["q_num_heads"])
        results[0] = core.merge_heads(g, g.Where(is_blind, 0, by_head))
    else:
        results[0] = g.Where(is_blind, 0, results[0])
    if is_wanted(node, 3) and node.attributes.get_int("qk_matmul_output_mode") == _WEIGHTS_MODE:
        results[3] = g.Where(is_blind, 0, results[3])
    return results


def operands_by_head(g: Site, node: ir.Node) -> tuple[Value, Value, Value]:
    """The query, and the keys and values with their cache."""
    query, key, value = operands(node, 3)
    past_key, past_value = optional_inputs(node, 4, 6)
    get = attribute_values(node).get
    if g.rank(query) == 3:
        query = core.split_heads(g, query, get("q_num_heads", 1))
        key, value = (core.split_heads(g, each, get("kv_num_heads", 1)) for each in (key, value))
    return query, core.appended(g, past_key, key), core.appended(g, past_value, value)


def hidden_by_position(g: Site, node: ir.Node, query: Value, key: Value) -> list[Value]:
    """A mask for each of causality, the window and the cache's length that hides some keys."""
    past_key, _, lengths = optional_inputs(node, 4, 7)
    get = attribute_values(node).get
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
    return hidden


def mask_for_every_key(g: Site, mask: Value, key: Value) -> Value:
    """The keys beyond the end of a mask are hidden."""
    if g.dim(mask, -1) is not None and g.dim(mask, -1) == g.dim(key, 2):
        return mask
    missing = g.Sub(g.size(key, 2), g.size(mask, -1))
    widths = g.Concat([0] * (2 * g.rank(mask) - 1), missing, axis=0)
    if g.dtype(mask) == dtypes.BOOL:
        return g.cast(g.Pad(g.cast(mask, dtypes.INT32), widths), dtypes.BOOL)
    return g.Pad(g.cast(mask, g.dtype(key)), widths, -math.inf)

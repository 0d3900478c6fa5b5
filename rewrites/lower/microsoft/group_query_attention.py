"""GroupQueryAttention and RotaryEmbedding, as onnxruntime's CPU kernels compute them."""

import functools
from typing import Any

import onnx_ir as ir

from opwright.models import dtypes
from opwright.ops.graph.builder import Decline, Value
from opwright.rewrites.lower.standard import attention_core as core
from opwright.rewrites.lower.standard.reading import (
    add_if_present,
    count_to,
    optional_inputs,
    outputs_for,
    settings,
    widened,
)
from opwright.rewrites.lower.standard.rotary import rotate, rotate_tokens
from opwright.rewrites.matching import operands
from opwright.rewrites.rule import Replacement, Site, Stage, rule

_DEFAULTS = {
    "num_heads": 1,
    "kv_num_heads": 1,
    "causal": 1,
    "do_rotary": 0,
    "local_window_size": -1,
    "qk_output": 0,
    "rotary_interleaved": 0,
    "scale": 0,
    "smooth_softmax": 0,
    "softcap": 0,
}
_ONLY_AT_DEFAULT = {"k_quant_type": "NONE", "v_quant_type": "NONE", "sliding_window_cache": 0}


@rule(Stage.LOWER, "com.microsoft::RotaryEmbedding")
def microsoft_rotary_embedding(g: Site, node: ir.Node) -> Replacement:
    """Write onnxruntime's RotaryEmbedding in standard ONNX."""
    x, positions, cos, sin = operands(node, 4)
    given = settings(
        node, interleaved=0, is_packed_batching=0, num_heads=0, rotary_embedding_dim=0, scale=1
    )
    if given["is_packed_batching"] or given["scale"] != 1:
        raise Decline("is_packed_batching and scale are not supported")
    if g.rank(positions) < 2:  # the position of the first token
        positions = g.Add(positions, g.Unsqueeze(count_to(g, g.size(x, -2)), [0]))
    heads = given["num_heads"] if given["rotary_embedding_dim"] else 0
    return rotate_tokens(g, node, g.Gather(cos, positions), g.Gather(sin, positions), heads)


@rule(Stage.LOWER, "com.microsoft::GroupQueryAttention")
def microsoft_group_query_attention(g: Site, node: ir.Node) -> Replacement:
    """Write GroupQueryAttention, with its cache and rotary embedding, in standard ONNX."""
    past_key, past_value, last, total, cos, sin, positions, bias, sinks = optional_inputs(
        node, 3, 12
    )
    given = settings(node, **_DEFAULTS, **_ONLY_AT_DEFAULT)
    if asked := [name for name, default in _ONLY_AT_DEFAULT.items() if given[name] != default]:
        raise Decline(f"{asked[0]} is not supported")
    if last is None or total is None:
        raise Decline("it lacks its sequence lengths")
    query, key, value = _heads(g, node, given)
    dtype, new = g.dtype(query), g.size(query, 2)
    last, total = (g.Reshape(g.cast(each, dtypes.INT64), [-1]) for each in (last, total))
    # A prompt starts at 0 and may be padded on the right. Later tokens end at `last`.
    is_prompt = g.Equal(total, new)
    first = g.Where(is_prompt, 0, g.Sub(g.Add(last, 1), new))
    at = core.query_positions(g, query, first)
    if given["do_rotary"]:
        turns = g.Squeeze(at, [1, 3])
        if positions is not None:  # of which a prompt uses only the first
            start = g.Slice(positions, [0, 0], [1, 1], [0, 1])
            turns = g.Where(is_prompt, g.Add(turns, start), positions)
        angles = g.Gather(cos, turns), g.Gather(sin, turns)
        query, key = (rotate(g, x, *angles, given["rotary_interleaved"]) for x in (query, key))
    capacity = total if past_key is None else _larger(g, total, g.size(past_key, 2))
    rows = _cache_rows(g, key, past_key, first, capacity, given["kv_num_heads"])
    present = _gathered(g, past_key, key, rows), _gathered(g, past_value, value, rows)
    key, value = (widened(g, g.Slice(each, [0], total, [2])) for each in present)
    query = widened(g, query)
    added = core.penalty(g, _hidden(g, at, key, last, given), g.dtype(query))
    if sinks is None and given["smooth_softmax"] == 1:
        sinks = g.const([0], dtype)
    output, _ = core.attend(
        g,
        query,
        key,
        value,
        add_if_present(g, added, bias and g.Slice(bias, [0], total, [3])),
        scale=given["scale"] or None,
        softcap=given["softcap"],
        sinks=sinks and widened(g, sinks),
        may_hide_all_keys=given["local_window_size"] >= 0,
    )
    return outputs_for(node, g.cast(core.merge_heads(g, output), dtype), *present)


def _heads(g: Site, node: ir.Node, given: dict[str, Any]) -> list[Value]:
    counts = [given["num_heads"], given["kv_num_heads"], given["kv_num_heads"]]
    if node.inputs[1] is None:
        return g.split(core.split_heads(g, operands(node, 1)[0], sum(counts)), counts, 1, 3)
    return [core.split_heads(g, x, n) for x, n in zip(operands(node, 3), counts, strict=True)]


def _larger(g: Site, left: Value, right: Value) -> Value:
    """Max takes integers only from opset 12 on."""
    return g.Where(g.Less(left, right), right, left)


def _hidden(g: Site, at: Value, key: Value, last: Value, given: dict[str, Any]) -> Value:
    keys = core.key_positions(g, key)
    hidden = [g.Greater(keys, core.per_entry(g, last))]
    if given["causal"]:
        hidden.append(g.Greater(keys, at))
    if (window := given["local_window_size"]) >= 0:
        hidden.append(g.Less(keys, g.Sub(at, window - 1)))
    return functools.reduce(g.Or, hidden)


def _cache_rows(
    g: Site, new: Value, past: Value | None, first: Value, capacity: Value, heads: int
) -> Value:
    """[batch, heads, capacity]: where each row of the new cache is, as `_gathered` lays them out.

    Each batch entry keeps its own number of old rows. Its new rows follow, and then zeros.
    """
    old, added = g.const([0]) if past is None else g.size(past, 2), g.size(new, 2)
    zeros = g.Add(old, added)
    places = count_to(g, capacity)
    fresh = g.Sub(places, g.Reshape(first, [-1, 1, 1]))
    rows = g.Where(
        g.Less(fresh, 0), places, g.Where(g.Less(fresh, added), g.Add(old, fresh), zeros)
    )
    blocks = g.Reshape(count_to(g, g.Mul(g.size(new, 0), heads)), [-1, heads, 1])
    return g.Add(g.Mul(blocks, g.Add(zeros, 1)), rows)


def _gathered(g: Site, past: Value | None, new: Value, rows: Value) -> Value:
    candidates = core.appended(g, past, g.Pad(new, [0, 0, 0, 0, 0, 0, 1, 0]))
    return g.Gather(g.Reshape(candidates, g.Concat([-1], g.size(new, 3), axis=0)), rows)

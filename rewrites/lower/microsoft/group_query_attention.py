"""GroupQueryAttention and RotaryEmbedding, as onnxruntime's CPU kernels compute them."""

import functools

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower import attention_core as core
from opwright.rewrites.lower.microsoft.attention import require_present_outputs
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering
from opwright.rewrites.lower.reading import (
    add_if_present,
    count_to,
    optional_inputs,
    outputs_for,
    widened,
)
from opwright.rewrites.lower.standard.rotary import rotate, rotate_tokens


@lowering("RotaryEmbedding")
def microsoft_rotary_embedding(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write onnxruntime's RotaryEmbedding in standard ONNX."""
    x, positions, cos, sin = operands(node, 4)
    if g.rank(positions) < 2:  # the position of the first token
        positions = g.Add(positions, g.Unsqueeze(count_to(g, g.size(x, -2)), [0]))
    pairs = given["rotary_embedding_dim"] // 2
    cos, sin = (_angles_at(g, table, positions, pairs) for table in (cos, sin))
    return rotate_tokens(g, node, cos, sin, given["num_heads"] if pairs else 0)


def _angles_at(g: Site, table: Value, positions: Value, pairs: int) -> Value:
    """The kernel steps through the table by `pairs` numbers, even if its rows are wider."""
    if not pairs or g.dim(table, 1) == pairs:
        return g.Gather(table, positions)
    starts = g.Unsqueeze(g.Mul(positions, pairs), [2])
    return g.Gather(g.Reshape(table, [-1]), g.Add(starts, np.arange(pairs)))


@lowering("GroupQueryAttention")
def microsoft_group_query_attention(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write GroupQueryAttention, with its cache and rotary embedding, in standard ONNX."""
    past_key, past_value, last, total, cos, sin, positions, bias, sinks = optional_inputs(
        node, 3, 12
    )
    require_present_outputs(node, past_key, past_value)
    if last is None or total is None:
        raise Decline("it lacks its sequence lengths")
    query, key, value = _heads(g, node, given)
    dtype, new = g.dtype(query), g.size(query, 2)
    last, total = (g.Reshape(g.cast(each, dtypes.INT64), [-1]) for each in (last, total))
    # A prompt starts at 0 and may be padded on the right. Later tokens end at `last`.
    is_prompt = g.Equal(total, new)
    first = g.Where(is_prompt, 0, g.Sub(g.Add(last, 1), new))
    at = core.query_positions(g, query, first)
    # A layer that shares another's cache brings no keys: the past already holds them all.
    may_lack_keys = g.dim(key, 2) is None or g.dim(key, 2) != g.dim(query, 2)
    if given["do_rotary"]:
        turns = g.Squeeze(at, [1, 3])
        if positions is not None:
            turns = _given_positions(g, positions, turns, is_prompt)
        angles = [g.Gather(cos, turns), g.Gather(sin, turns)]
        query = rotate(g, query, angles[0], angles[1], given["rotary_interleaved"])
        if may_lack_keys:
            angles = [g.Slice(each, [0], g.size(key, 2), [1]) for each in angles]
        key = rotate(g, key, angles[0], angles[1], given["rotary_interleaved"])
    kept = g.Where(g.Equal(g.size(key, 2), 0), g.Add(last, 1), first) if may_lack_keys else first
    capacity = total if past_key is None else _larger(g, total, g.size(past_key, 2))
    rows = _cache_rows(g, key, past_key, kept, capacity, given["kv_num_heads"])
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


def _heads(g: Site, node: ir.Node, given: Attributes) -> list[Value]:
    counts = [given["num_heads"], given["kv_num_heads"], given["kv_num_heads"]]
    if node.inputs[1] is None:
        return g.split(core.split_heads(g, operands(node, 1)[0], sum(counts)), counts, 1, 3)
    query, *others = operands(node, 3)
    query = core.split_heads(g, query, counts[0])
    # Reshape cannot work out the head size of keys that are empty.
    shape = g.Concat([0, 0, counts[1]], g.size(query, 3), axis=0)
    return [query, *(core.heads_first(g, g.Reshape(each, shape)) for each in others)]


def _given_positions(g: Site, positions: Value, counted: Value, is_prompt: Value) -> Value:
    """A prompt starts at the first position id. Later steps read the ids as one flat list."""
    flat = g.Reshape(positions, [-1])
    order = g.Reshape(count_to(g, g.Reshape(g.Size(counted), [1])), g.Shape(counted))
    return g.Add(g.Gather(flat, g.Where(is_prompt, 0, order)), g.Where(is_prompt, counted, 0))


def _larger(g: Site, left: Value, right: Value) -> Value:
    """Max takes integers only from opset 12 on."""
    return g.Where(g.Less(left, right), right, left)


def _hidden(g: Site, at: Value, key: Value, last: Value, given: Attributes) -> Value:
    keys = core.key_positions(g, key)
    hidden = [g.Greater(keys, core.per_entry(g, last))]
    if given["causal"]:
        hidden.append(g.Greater(keys, at))
    if (window := given["local_window_size"]) >= 0:
        hidden.append(g.Less(keys, g.Sub(at, window - 1)))
    return functools.reduce(g.Or, hidden)


def _cache_rows(
    g: Site, new: Value, past: Value | None, kept: Value, capacity: Value, heads: int
) -> Value:
    """[batch, heads, capacity]: where each row of the new cache is, as `_gathered` lays them out.

    Each batch entry keeps its own number of old rows. Its new rows follow, and then zeros.
    """
    old, added = g.const([0]) if past is None else g.size(past, 2), g.size(new, 2)
    zeros = g.Add(old, added)
    places = count_to(g, capacity)
    fresh = g.Sub(places, g.Reshape(kept, [-1, 1, 1]))
    rows = g.Where(
        g.Less(fresh, 0), places, g.Where(g.Less(fresh, added), g.Add(old, fresh), zeros)
    )
    blocks = g.Reshape(count_to(g, g.Mul(g.size(new, 0), heads)), [-1, heads, 1])
    return g.Add(g.Mul(blocks, g.Add(zeros, 1)), rows)


def _gathered(g: Site, past: Value | None, new: Value, rows: Value) -> Value:
    candidates = core.appended(g, past, g.Pad(new, [0, 0, 0, 0, 0, 0, 1, 0]))
    return g.Gather(g.Reshape(candidates, g.Concat([-1], g.size(new, 3), axis=0)), rows)

"""Attention and MultiHeadAttention, as onnxruntime's CPU kernels compute them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.facts import shape_of
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import look_through
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.interpreter import run_on_onnxruntime
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower import attention_core as core
from opwright.rewrites.lower.microsoft.coverage import DOMAIN, Attributes, lowering
from opwright.rewrites.lower.reading import (
    add_if_present,
    count_to,
    optional_inputs,
    outputs_for,
    widened,
)


@lowering("Attention")
def microsoft_attention(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write onnxruntime's Attention, with its projection, in standard ONNX."""
    x, weights = operands(node, 2)
    bias, mask, past, score_bias = optional_inputs(node, 2, 6)
    if mask is not None and g.rank(mask) == 2:
        mask = _without_single_column(g, mask)
    projected = add_if_present(g, g.MatMul(x, weights), bias)
    sizes = given["qkv_hidden_sizes"] or g.Expand(g.Div(g.size(weights, 1), 3), [3])
    query, key, value = (
        core.split_heads(g, part, given["num_heads"]) for part in g.split(projected, sizes, 2, 3)
    )
    past_key, past_value = (past and g.Gather(past, index) for index in (0, 1))
    key, value = core.appended(g, past_key, key), core.appended(g, past_value, value)
    output, _ = _attend(g, query, key, value, mask, score_bias, past_key, given, True)
    present = g.Concat(g.Unsqueeze(key, [0]), g.Unsqueeze(value, [0]), axis=0)
    return outputs_for(node, output, present)


def _on_the_unpacked_kernel(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    """onnxruntime's CPU kernel takes no packed layout, but gives the meaning of one."""
    padded: list[Any] = [*inputs, *[None] * (3 - len(inputs))]
    query, key, value, *rest = padded

    def parts(packed: Array) -> list[Array]:
        return [part.reshape(*packed.shape[:2], -1) for part in np.moveaxis(packed, 3, 0)]

    if query.ndim == 5:
        query, key, value = parts(query)
    elif key is not None and key.ndim == 5:
        key, value = parts(key)
    return run_on_onnxruntime(node, [query, key, value, *rest], {"": 17, node.domain: 1})


@lowering("MultiHeadAttention", reference=_on_the_unpacked_kernel)
def microsoft_multi_head_attention(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write MultiHeadAttention, in any of its layouts, in standard ONNX."""
    (first,) = operands(node, 1)
    second, third, bias, mask, score_bias, past_key, past_value = optional_inputs(node, 1, 8)
    require_present_outputs(node, past_key, past_value)
    heads = given["num_heads"]

    def unpacked(packed: Value, count: int) -> list[Value]:
        if g.rank(packed) != 5:
            raise Decline(f"{packed.name!r} is not in a packed layout")
        return [g.Gather(packed, index, axis=3) for index in range(count)]

    is_cached = second is not None and g.rank(second) == 4
    if second is None:
        parts = unpacked(first, 3)
    elif third is None:
        parts = [first, *unpacked(second, 2)]
    else:
        parts = [first, second, third]
    start = g.const([0])
    for index, part in enumerate(parts[: 1 if is_cached else 3]):  # a cache already holds its bias
        is_split = len(g.shape(part) or ()) == 4
        if bias is not None:
            stop = g.Add(start, g.Mul(g.size(part, 3), heads) if is_split else g.size(part, 2))
            share = g.Slice(bias, start, stop, [0])
            part, start = g.Add(part, g.Reshape(share, [heads, -1]) if is_split else share), stop
        parts[index] = core.heads_first(g, part) if is_split else core.split_heads(g, part, heads)
    query, key, value = parts
    if is_cached and past_key is not None:
        raise Decline("it has two caches")
    is_square = g.dim(query, 2) is not None and g.dim(query, 2) == g.dim(key, 2)
    key, value = core.appended(g, past_key, key), core.appended(g, past_value, value)
    output, scores = _attend(g, query, key, value, mask, score_bias, past_key, given, is_square)
    is_causal = given["unidirectional"]  # the kernel's fill for hidden scores is unspecified
    return outputs_for(node, output, key, value, None if is_causal else scores)


def require_present_outputs(
    node: ir.Node, past_key: Value | None, past_value: Value | None
) -> None:
    """The kernels join the old keys to the new ones in those outputs, and misread without them."""
    if (past_key is None) != (past_value is None):
        raise Decline("it has only one of past_key and past_value")
    if past_key is not None and sum(bool(each.name) for each in node.outputs[1:3]) < 2:
        raise Decline("it has a past but no present outputs, so onnxruntime's result is undefined")


def _without_single_column(g: Site, mask: Value) -> Value | None:
    """Attention ignores a mask of [batch, 1], whatever it holds."""
    if isinstance(columns := g.dim(mask, 1), int):
        return None if columns == 1 else mask
    return g.Where(g.Equal(g.size(mask, 1), 1), 1, mask)


def _attend(
    g: Site,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    past: Value | None,
    given: Attributes,
    has_a_key_per_query: bool,
) -> tuple[Value, Value]:
    dtype = g.dtype(query)
    query, key, value = (widened(g, each) for each in (query, key, value))
    keys, added = core.key_positions(g, key), None
    if mask is not None:
        padding = _padding(g, mask, keys, query)
        added = core.penalty(g, padding, g.dtype(query), given["mask_filter_value"])
    if given["unidirectional"]:
        is_later = g.Greater(keys, core.query_positions(g, query, past and g.size(past, 2)))
        if not has_a_key_per_query:  # the kernel hides nothing from the last query
            last = g.Sub(g.size(query, 2), 1)
            is_later = g.And(is_later, g.Less(core.query_positions(g, query, None), last))
        lowest = float(ir.DataType.FLOAT.min)
        added = g.Where(is_later, lowest, added or g.const(0, g.dtype(query)))
    added = add_if_present(g, added, bias and widened(g, bias))
    output, scores = core.attend(g, query, key, value, added, scale=given["scale"] or None)
    return g.cast(core.merge_heads(g, output), dtype), g.cast(scores, dtype)


def counted_mask(lengths: Value) -> Value | None:
    """The mask of [batch, tokens] whose ones were counted to give these lengths."""
    lengths, mask = look_through(lengths, "Cast"), None
    if node := made_by(lengths, *(f"{DOMAIN}::{q}EmbedLayerNormalization" for q in ("", "Q"))):
        mask = node.inputs[7] if len(node.inputs) > 7 else None
    elif node := made_by(lengths, "ReduceSum"):
        mask = node.inputs[0]
    ranks = [each and len(shape_of(each) or ()) for each in (lengths, mask)]
    return mask if ranks == [1, 2] else None


def _padding(g: Site, mask: Value, keys: Value, query: Value) -> Value:
    """Which keys are hidden, shaped to broadcast against the scores."""
    rank = g.rank(mask)
    if rank in (2, 3):
        return g.Unsqueeze(g.Less(mask, 1), [1, 2] if rank == 2 else [1])
    if rank != 1:
        raise Decline(f"a mask of rank {rank} is not supported")
    # The end of each sequence, which may be followed by the start of each.
    bounds, batch = g.cast(mask, dtypes.INT64), g.size(query, 0)
    if g.dim(mask, 0) is not None and g.dim(mask, 0) == g.dim(query, 0):
        # Written alike for every layer, the mask is computed only once.
        if (counted := counted_mask(mask)) and g.dim(counted, 1) == (g.dim(keys, 0) or ""):
            keys = count_to(g, g.size(counted, 1))
        return g.Not(g.Less(keys, core.per_entry(g, bounds)))
    is_after = g.Not(g.Less(keys, core.per_entry(g, g.Slice(bounds, [0], batch, [0]))))
    twice = g.Mul(batch, 2)
    starts = g.Slice(g.Concat(bounds, bounds, axis=0), batch, twice, [0])
    has_starts = g.cast(g.Equal(g.size(mask, 0), twice), dtypes.INT64)
    return g.Or(is_after, g.Less(keys, core.per_entry(g, g.Mul(starts, has_starts))))

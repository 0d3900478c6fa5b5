"""Attention to `Concat(past, new)`, which is how torch and optimum export a decoder's cache.

CachedAttention gives the joined cache as well, so it replaces three nodes at once.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import is_no_op, look_through
from opwright.models import dtypes
from opwright.models.graphs import attribute_values, op_name, subgraphs
from opwright.ops.builtin.cached_attention.definition import CACHED_ATTENTION
from opwright.ops.builtin.masked_attention.definition import (
    MASKED_ATTENTION,
    SWAP_HEADS_AND_TOKENS,
    dims_by_head,
)
from opwright.rewrites.engine.rule import Site, graph_pass
from opwright.rewrites.fuse.attention.input_sizes import InputSizes
from opwright.rewrites.fuse.attention.operands import merged_heads, trace


class _Layer(NamedTuple):
    attention: ir.Node
    joins: tuple[ir.Node, ir.Node]
    """The Concat nodes of the keys and of the values."""


def _join_behind(value: Value | None) -> ir.Node | None:
    join = value and made_by(look_through(value, is_no_op), "Concat")
    if not join or len(join.inputs) != 2 or len(join.outputs[0].shape or ()) != 4:
        return None
    return join if join.attributes.get_int("axis") in (2, -2) else None


def _layers(graph: ir.Graph) -> Iterator[_Layer]:
    for node in graph:
        if op_name(node) == MASKED_ATTENTION.qualified_name:
            keys, values = map(_join_behind, node.inputs[1:3])
            if keys and values and keys is not values:
                yield _Layer(node, (keys, values))


@graph_pass(start=lambda graph: next((layer.attention for layer in _layers(graph)), None))
def fuse_growing_cache(g: Site, first: ir.Node) -> dict[Value, Value]:
    """Let CachedAttention extend a cache while it reads it, and measure the sizes only once."""
    graph = g.facts.model.graph
    layers, places = list(_layers(graph)), {node: place for place, node in enumerate(graph)}
    joins = [join for layer in layers for join in layer.joins]
    replacements = InputSizes(g, graph).in_place_of_shapes(joins)
    reasons = []
    for layer in layers:
        try:
            if any(join.outputs[0] in replacements for join in layer.joins):
                raise Decline("another layer extends its cache")
            if _needs_the_joined_cache(layer, places, replacements):
                raise Decline("its query or its mask is computed from the extended cache")
            replacements |= _fused(g, layer)
        except Decline as reason:
            reasons.append(reason)
    if len(reasons) == len(layers):
        raise reasons[0]
    return replacements


def _needs_the_joined_cache(
    layer: _Layer, places: dict[ir.Node, int], replaced: Collection[Value]
) -> bool:
    """Whether one node for all three would have to come before itself."""
    earliest, inputs = min(places[join] for join in layer.joins), layer.attention.inputs
    pending = [inputs[0], *inputs[3:], *(each for join in layer.joins for each in join.inputs)]
    seen = set()
    while pending:
        value = pending.pop()
        node = value.producer() if value and value not in replaced else None
        if node is None or node in seen or places[node] < earliest:
            continue
        if node in layer.joins or any(subgraphs(node)):
            return True
        seen.add(node)
        pending += node.inputs
    return False


def _fused(g: Site, layer: _Layer) -> dict[Value, Value]:
    attention, (key_join, value_join) = layer
    query, _, _, scale, fill, mask, bias, spans = MASKED_ATTENTION.padded(attention.inputs)
    given = MASKED_ATTENTION.keywords(attribute_values(attention), 1)
    (past_key, key), (past_value, value) = operands(key_join, 2), operands(value_join, 2)
    if g.dtype(query) != dtypes.FLOAT32 or g.dtype(key) != dtypes.FLOAT32:
        raise Decline(f"there is no kernel that extends a cache of {g.dtype(key)}")
    batch, heads, tokens, size = dims_by_head(g.shape(query) or (None,) * 4, given["heads"])
    kv_heads, result = g.dim(key, 1), attention.outputs[0]
    if not (isinstance(heads, int) and isinstance(kv_heads, int) and isinstance(size, int)):
        raise Decline("the number of heads or their size is not fixed")
    expected = (batch, kv_heads, tokens, size)
    if spans or None in expected or 0 in (kv_heads, size) or heads % kv_heads:
        raise Decline("its queries are not known to be one for each new token")
    if g.shape(key) != expected or g.shape(value) != expected:
        raise Decline("its new keys and values are not known to have the shape of its queries")
    if dims_by_head(g.shape(result) or (None,) * 4, heads) != (batch, heads, tokens, size):
        raise Decline("its mask may broadcast the result")
    y, present_key, present_value = g.call(
        CACHED_ATTENTION,
        _by_token(g, query, heads * size),
        past_key,
        past_value,
        *(_by_token(g, each, kv_heads * size) for each in (key, value)),
        *(None, None, None, None, mask, bias),
        heads=heads,
        kv_heads=kv_heads,
        scale=g.known(scale),
        fill=g.known(fill),
        **{name: given[name] for name in ("invert", "fills", "zeroes")},
    )
    if not given["merge_heads"]:
        y = g.Transpose(g.Reshape(y, [0, 0, heads, size]), perm=SWAP_HEADS_AND_TOKENS)
    return {result: y, key_join.outputs[0]: present_key, value_join.outputs[0]: present_value}


def _by_token(g: Builder, tensor: Value, width: int) -> Value:
    """As [batch, tokens, heads * size], from before the heads were split if possible."""
    if g.rank(tensor) == 3:
        return tensor
    source, order, _ = trace(g, tensor, takes_scale=False)
    swapped = [order[axis] for axis in SWAP_HEADS_AND_TOKENS]
    by_head = source if swapped == sorted(swapped) else g.Transpose(source, perm=swapped)
    return merged_heads(g, by_head, width)

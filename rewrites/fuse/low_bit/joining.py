"""Products of the same rows, such as queries, keys and values, as one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import is_widening, look_through
from opwright.graph.patterns.nodes import is_last_axis
from opwright.models.graphs import attribute_values, op_name
from opwright.ops.builtin.cached_attention.definition import CACHED_ATTENTION
from opwright.ops.builtin.low_bit_linear.definition import LOW_BIT_LINEAR
from opwright.rewrites.engine.rule import Replacement, Site, Stage, graph_pass, rule
from opwright.rewrites.fuse.linear.weights import contents, is_replaceable, stored
from opwright.rewrites.fuse.low_bit.neighbours import AFTER_THE_BIAS, FORMAT, parts_of, source_of
from opwright.rewrites.fuse.low_bit.products import call_low_bit
from opwright.rewrites.lower.reading import again

_BY_COLUMN = ("weights", "scales", "zero_points", "float_zero_points", "bias")
# The result has to be split again, so joining only two would not save a node.
_FEWEST = 3


def _tensors(parts: Mapping[str, Any]) -> dict[str, Value]:
    """As the file holds them."""
    return {name: look_through(parts[name], is_widening) for name in _BY_COLUMN if name in parts}


def _groups(graph: ir.Graph) -> list[list[ir.Node]]:
    alike = defaultdict(list)
    for node in (each for each in graph if op_name(each) == LOW_BIT_LINEAR.qualified_name):
        parts = parts_of(node)
        tensors = _tensors(parts)
        if parts.keys().isdisjoint(AFTER_THE_BIAS) and all(map(is_replaceable, tensors.values())):
            layout = [parts.get(name) for name in FORMAT if name != "columns"]
            kinds = [(name, each.dtype) for name, each in tensors.items() if name != "bias"]
            alike[(*source_of(parts), *layout, *kinds)].append(node)
    return [nodes for nodes in alike.values() if len(nodes) >= _FEWEST]


def _joined(g: Site, nodes: Sequence[ir.Node]) -> list[Value]:
    members = list(map(parts_of, nodes))
    widths, tensors = [each["columns"] for each in members], list(map(_tensors, members))
    parts = members[0] | {"columns": sum(widths)}
    for name, like in {name: value for each in tensors for name, value in each.items()}.items():
        # Only a bias may be missing.
        pieces = [
            contents(g, each[name]).ravel() if name in each else np.zeros(width, g.dtype(like))
            for each, width in zip(tensors, widths, strict=True)
        ]
        is_flat = g.rank(like) < 2
        shape = (-1,) if is_flat else (-1, *contents(g, like).shape[1:])
        parts[name] = stored(g, np.concatenate(pieces).reshape(shape), like, "joined")
    return g.split(call_low_bit(g, nodes[0].outputs[0], parts), widths, -1, len(widths))


@graph_pass(lambda graph: next((nodes[0] for nodes in _groups(graph)), None))
def join_low_bit_products(g: Site, start: ir.Node) -> Mapping[Value, Value]:
    """Compute the LowBitLinear nodes that read the same rows as one, and split its result."""
    return {
        node.outputs[0]: piece
        for nodes in _groups(g.facts.model.graph)
        for node, piece in zip(nodes, _joined(g, nodes), strict=True)
    }


@rule(Stage.FUSE_LATE, CACHED_ATTENTION)
def fuse_split_into_attention(g: Site, node: ir.Node) -> Replacement:
    """Give CachedAttention its queries, keys and values side by side, as they were computed."""
    query, past_key, past_value, key, value, *others = CACHED_ATTENTION.padded(node.inputs)
    split = made_by(query, "Split")
    if split is None or list(split.outputs) != [query, key, value]:
        return None
    (whole,), given = operands(split, 1), attribute_values(node)
    heads, kv_heads = given.get("heads", 1), given.get("kv_heads", 1)
    width, *kv_widths = (g.dim(each, -1) for each in split.outputs)
    if not is_last_axis(split.attributes.get_int("axis", 0), whole) or not isinstance(width, int):
        return None
    if heads <= 0 or width % heads or kv_widths != [width // heads * kv_heads] * 2:
        return None
    return again(g, node, [whole, past_key, past_value, None, None, *others])

"""What each input of a model is for, as far as its name and its readers tell."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import shape_of
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.graphs import element_type, nested_graphs, op_name, to_array

GROUP_QUERY_ATTENTION = "com.microsoft::GroupQueryAttention"

_INDEX_PRESERVING_OPS = frozenset(
    "Cast Expand Flatten Identity Reshape Slice Squeeze Transpose Unsqueeze".split()
)
# By op and by the position of the indices, the position of the table.
_LOOK_UPS = {
    ("Gather", 1): 0,
    ("aten::embedding", 1): 0,
    ("com.microsoft::GatherBlockQuantized", 1): 0,
    ("com.microsoft::EmbedLayerNormalization", 0): 2,
    ("com.microsoft::EmbedLayerNormalization", 1): 3,
    ("com.microsoft::RotaryEmbedding", 1): 2,
    ("RotaryEmbedding", 3): 1,
}
# By op, the inputs whose values say how large the result is or how long it takes.
_SIZING_INPUTS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0, 1),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Tile": (1,),
    "Upsample": (1,),
}


def is_mask(value: ir.Value) -> bool:
    return element_type(value) == dtypes.BOOL or "mask" in (value.name or "").lower()


def is_cache(value: ir.Value) -> bool:
    """A decoder's keys or values for the earlier tokens."""
    is_named = any(word in (value.name or "").lower() for word in ("past", "cache"))
    is_read_so = bool({3, 4} & positions_in_group_query_attention(value))
    return len(value.shape or ()) >= 3 and (is_named or is_read_so)


def positions_in_group_query_attention(value: ir.Value) -> set[int]:
    return {position for node, position in value.uses() if op_name(node) == GROUP_QUERY_ATTENTION}


def counts_its_mask(graph: ir.Graph) -> bool:
    """GroupQueryAttention takes the sum of a mask for a length, so holes in one make no sense."""
    nodes = (node for inner in nested_graphs(graph) for node in inner)
    return any(op_name(node) == GROUP_QUERY_ATTENTION for node in nodes)


class LookUp(NamedTuple):
    node: ir.Node
    table: ir.Value
    rows: int


def look_ups(value: ir.Value) -> Iterator[LookUp]:
    """The nodes that take the value's elements for rows of a table."""
    for node, position in value.uses():
        if (where := _LOOK_UPS.get((op_name(node), position))) is not None:
            table = node.inputs[where] if where < len(node.inputs) else None
            shape = (shape_of(table) if table else None) or ()
            for rows in shape[node.attributes.get_int("axis", 0) :][:1]:
                if table and isinstance(rows, int) and rows:
                    yield LookUp(node, table, rows)
        elif node.op_type in _INDEX_PRESERVING_OPS and position == 0:
            yield from look_ups(node.outputs[0])


def changed_rows(value: ir.Value, other: ir.Graph) -> Array:
    """The rows that the value may name, and in which the other graph's table of that name differs.

    Random indices would hardly ever name one wrong word of a vocabulary.
    """
    changed = [np.zeros(0, np.int64)]
    for _, table, rows in look_ups(value):
        ours, twin = table.const_value, other.initializers.get(table.name or "")
        theirs = twin.const_value if twin else None
        if ours is None or theirs is None or ours is theirs or ours.shape != theirs.shape:
            continue
        if ours.shape[0] == rows:
            differs = (to_array(ours) != to_array(theirs)).reshape(rows, -1)
            changed.append(np.flatnonzero(differs.any(axis=1)))
    return np.concatenate(changed)


def values_that_decide_sizes(graph: ir.Graph) -> set[ir.Value]:
    """Large numbers in these, such as a duration or a scale, could exhaust the memory."""
    pending = [
        value
        for inner in nested_graphs(graph)
        for node in inner
        for position, value in enumerate(node.inputs)
        if value is not None and position in _SIZING_INPUTS.get(node.op_type, ())
    ]
    found = set(pending)
    while pending:
        if (node := pending.pop().producer()) and node.op_type not in ("Shape", "Size"):
            sources = set(filter(None, node.inputs)) - found
            found |= sources
            pending += sources
    return found

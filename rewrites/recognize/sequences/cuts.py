"""Writing the pieces of a tensor, whether or not their number is known."""

import itertools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opwright.graph import removal
from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import integer_in
from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.shapes import END

MOST_PIECES = 65536


def check_count(count: int) -> int:
    if not 0 < count <= MOST_PIECES:
        raise Decline(f"the number of pieces must be from 1 to {MOST_PIECES}, not {count}")
    return count


def ceil_div(g: Builder, length: Value, divisor: Value) -> Value:
    return g.Div(g.Add(length, g.Sub(divisor, 1)), divisor)


def checked_index(g: Builder, position: Value, count: Value) -> Value:
    """A position among `count` pieces, as a vector that counts from the start."""
    position, count = g.vector(position), g.vector(count)
    index = g.Add(position, g.Mul(g.cast(g.Less(position, 0), dtypes.INT64), count))
    is_inside = g.And(g.Greater(index, -1), g.Less(index, count))
    return g.require(is_inside, index, "the position is outside the sequence")


def tensor_split(g: Builder, x: Value, cuts: Value, axis: int, count: int | None = None) -> Value:
    """The sequence that `torch.tensor_split` gives, with `count` pieces if the caller knows."""
    cuts = g.cast(cuts, dtypes.INT64)
    if g.rank(cuts) == 0:
        count = count or integer_in(cuts)
    elif isinstance(length := g.dim(cuts, 0), int):
        count = length + 1
    if count is not None:
        pieces = g.call(TENSOR_SPLIT, x, cuts, axis=axis, num_outputs=check_count(count))
        return g.SequenceConstruct(*pieces)
    if g.rank(cuts):
        return slices_between(g, x, g.Concat([0], cuts, [END], axis=0), axis)
    cuts = g.require(g.Greater(cuts, 0), cuts, "the number of sections must be positive")
    padded = g.Add(g.size(x, axis), g.Range(g.Sub(cuts, 1), -1, -1))
    return g.SplitToSequence(x, g.Div(padded, cuts), axis=axis)


def split_by_sizes(g: Builder, x: Value, given: Value, axis: int, count: int) -> list[Value]:
    """`count` pieces of these sizes, which add up to the axis."""
    if (known := g.constant(given, count)) is None:
        return g.split(x, given, axis, count)
    sizes, length = known.tolist(), g.dim(x, axis)
    if min(sizes) < 0 or (isinstance(length, int) and sum(sizes) != length):
        raise Decline(f"the sizes {sizes} do not add up to {length}")
    is_balanced = sizes[0] - sizes[-1] <= 1 and all(a >= b for a, b in itertools.pairwise(sizes))
    if is_balanced and isinstance(length, int) and g.dtype(x) in TENSOR_SPLIT.types["T"]:
        return list(g.call(TENSOR_SPLIT, x, len(sizes), axis=axis, num_outputs=len(sizes)))
    return g.split(x, sizes, axis, len(sizes))


def slices_between(g: Builder, x: Value, edges: Value, axis: int) -> Value:
    """The sequence of slices between neighbouring edges."""

    def piece(body: Builder, turn: Value) -> Value:
        index = body.vector(turn)
        start, stop = body.Gather(edges, index), body.Gather(edges, body.Add(index, 1))
        return body.Slice(x, start, stop, [axis])

    return collect(g, g.Sub(g.size(edges, 0), 1), g.dtype(x), piece)


def collect(
    g: Builder, count: Value, dtype: DType, piece: Callable[[Builder, Value], Value]
) -> Value:
    """The sequence of `piece(builder, turn)` for `count` turns of a Loop."""
    g.require_opset(13)  # where a Loop can carry a sequence
    empty = g.SequenceEmpty(dtype=int(ir.DataType.from_numpy(dtype)))
    turn = ir.val(g.facts.fresh_name("turn"), ir.DataType.INT64, [])
    going = ir.val(g.facts.fresh_name("going"), ir.DataType.BOOL, [])
    so_far = ir.Value(name=g.facts.fresh_name("pieces"), type=empty.type)
    body = Builder(g.facts, "piece")
    outputs = [body.Identity(going), body.SequenceInsert(so_far, piece(body, turn))]
    graph = ir.Graph([turn, going, so_far], outputs, nodes=body.nodes, name="collect")
    removal.remove_unread(body.nodes)
    return g.Loop(g.scalar(count), np.array(True), empty, body=graph)

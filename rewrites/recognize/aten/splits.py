"""Operators that cut a tensor into a list, and those that read or join a list."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.facts import is_sequence
from opwright.graph.matching import integer_in
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.shapes import positive_axis, require
from opwright.rewrites.engine.rule import Replacement, Rule, Site, Stage, rule
from opwright.rewrites.recognize.aten import promotion
from opwright.rewrites.recognize.aten.layout import axis_of
from opwright.rewrites.recognize.aten.table import aten
from opwright.rewrites.recognize.sequences import cuts
from opwright.rewrites.recognize.sequences.lists import named_pieces

_UNEVEN = "the number of sections must be a divisor of the axis"


def _unpacked(g: Site, sequence: Value, count: int | None) -> Replacement:
    if count is None:
        return sequence
    if (pieces := named_pieces(sequence)) is not None:
        require(len(pieces) == count, "{} pieces are unpacked into {}", len(pieces), count)
        return pieces
    positions = _expect(g, g.SequenceLength(sequence), count, g.const(np.arange(count)))
    return [g.SequenceAt(sequence, g.Gather(positions, index)) for index in range(count)]


def _expect(g: Site, found: Value, count: int, value: Value) -> Value:
    return g.require(g.Equal(found, count), value, f"the model expects {count} pieces")


def _tensor_split(x: Array, where: Array, dim: int) -> list[Array]:
    return np.array_split(x, where.tolist(), dim)


@aten("tensor_split", _tensor_split)
def tensor_split(
    g: Site, x: Value, where: Value, dim: int, *, count: int | None = None
) -> Replacement:
    return _unpacked(g, cuts.tensor_split(g, x, where, axis_of(g, x, dim)), count)


def _directed_split(name: str, least_rank: int, usual_axis: int) -> Rule:
    def axis_for(rank: int) -> int:
        require(rank >= least_rank, f"{name} needs a rank of {{}} or more", least_rank)
        return min(usual_axis, rank - 1)

    def reference(x: Array, where: Array) -> list[Array]:
        axis = axis_for(x.ndim)
        require(where.ndim or (where > 0 and x.shape[axis] % where == 0), _UNEVEN)
        return _tensor_split(x, where, axis)

    def convert(g: Site, x: Value, where: Value, *, count: int | None = None) -> Replacement:
        axis = axis_for(g.rank(x))
        if g.rank(where):
            return _unpacked(g, cuts.tensor_split(g, x, where, axis), count)
        sections = g.cast(where, dtypes.INT64)
        divisor = g.require(g.Greater(sections, 0), sections, _UNEVEN)
        checked = g.require(g.Equal(g.Mod(g.size(x, axis), divisor), 0), sections, _UNEVEN)
        return _unpacked(g, cuts.tensor_split(g, x, checked, axis, integer_in(where)), count)

    return aten(name, reference)(convert)


RULES = [
    _directed_split("hsplit", 1, 1),
    _directed_split("vsplit", 2, 0),
    _directed_split("dsplit", 3, 2),
]


def _split(x: Array, sizes: Array, dim: int) -> list[Array]:
    length = x.shape[dim]
    if sizes.ndim:
        require(sizes.sum() == length and (sizes >= 0).all(), "the sizes must add up to the axis")
        return np.split(x, np.cumsum(sizes), dim)[:-1]
    require(sizes > 0 or sizes == length == 0, "the size of a piece must be positive")
    return np.split(x, range(sizes, length, max(sizes.item(), 1)), dim)


@aten("split", _split, "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(g: Site, x: Value, sizes: Value, dim: int, *, count: int | None = None) -> Replacement:
    axis, sizes = axis_of(g, x, dim), g.cast(sizes, dtypes.INT64)
    if g.rank(sizes) == 0:
        length, size = g.size(x, axis), g.vector(sizes)
        if (integer_in(size) or 0) <= 0:
            is_valid = g.Or(g.Greater(size, 0), g.And(g.Equal(size, 0), g.Equal(length, 0)))
            size = g.require(is_valid, _at_least_one(g, size), "a piece's size must be positive")
        # An empty axis gives one empty piece.
        return _in_steps(g, x, axis, size, _at_least_one(g, cuts.ceil_div(g, length, size)), count)
    if count is None:
        return g.SplitToSequence(x, sizes, axis=axis)
    return cuts.split_by_sizes(g, x, sizes, axis, count)


def _at_least_one(g: Site, number: Value) -> Value:
    return g.Add(number, g.cast(g.Equal(number, 0), dtypes.INT64))


def _in_steps(
    g: Site, x: Value, axis: int, size: Value, found: Value, count: int | None
) -> Replacement:
    """`found` pieces of one size, of which the last takes what is left."""
    full = g.Sub(found, 1) if count is None else g.const([count - 1])
    if count is not None:
        size = _expect(g, found, count, size)
    rest = g.Sub(g.size(x, axis), g.Mul(size, full))
    sizes = g.Concat(g.Expand(size, full), rest, axis=0)
    if count is None:
        return g.SplitToSequence(x, sizes, axis=axis)
    return cuts.split_by_sizes(g, x, sizes, axis, count)


def _chunk(x: Array, chunks: Array, dim: int) -> list[Array]:
    require(chunks > 0, "the number of chunks must be positive")
    length = x.shape[dim]
    return _split(x, -(-length // chunks), dim) if length else [x] * chunks.item()


@aten("chunk", _chunk, "unsafe_chunk")
def chunk(g: Site, x: Value, chunks: Value, dim: int, *, count: int | None = None) -> Replacement:
    axis, chunks = axis_of(g, x, dim), g.vector(chunks)
    chunks = g.require(g.Greater(chunks, 0), chunks, "the number of chunks must be positive")
    length = g.size(x, axis)
    size = cuts.ceil_div(g, length, chunks)
    # There may be fewer pieces than were asked for, but an empty axis gives them all.
    when_empty = g.Mul(g.cast(g.Equal(length, 0), dtypes.INT64), chunks)
    found = g.Add(cuts.ceil_div(g, length, _at_least_one(g, size)), when_empty)
    return _in_steps(g, x, axis, size, found, count)


@aten("unbind", lambda x, dim: [np.asarray(piece) for piece in np.moveaxis(x, dim, 0)])
def unbind(g: Site, x: Value, dim: int, *, count: int | None = None) -> Replacement:
    axis = axis_of(g, x, dim)
    if count is None:
        return g.SplitToSequence(x, axis=axis, keepdims=0)
    positions = _expect(g, g.size(x, axis), count, g.const(np.arange(count)))
    return [g.Gather(x, g.Gather(positions, index), axis=axis) for index in range(count)]


@aten("__getitem__", lambda items, index: items[index.item()])
def get_item(g: Site, items: Value, index: Value) -> Replacement:
    return g.SequenceAt(items, index) if is_sequence(items) else g.Gather(items, index)


@rule(Stage.RECOGNIZE, "prim::ListConstruct", reference=lambda _, items: [list(items)])
def aten_list(g: Site, node: ir.Node) -> Replacement:
    """Recognise a list of tensors, as PyTorch writes it before opset 11."""
    return g.SequenceConstruct(*node.inputs) if node.inputs else g.SequenceEmpty()


@aten("append", lambda items, item: [*items, item])
def append(g: Site, items: Value, item: Value) -> Replacement:
    if not is_sequence(items):
        raise Decline("it adds to a list of numbers")
    return g.SequenceInsert(items, item)


@aten("len", lambda items: np.array(len(items), np.int64))
def count_items(g: Site, items: Value) -> Replacement:
    return g.SequenceLength(items) if is_sequence(items) else g.scalar(g.size(items, 0))


def _cat(tensors: list[Array], dim: int) -> Array:
    dtype = promotion.common_type([each.dtype for each in tensors])
    # PyTorch skips empty vectors, whatever the rank of the others.
    kept = [each for each in tensors if each.shape != (0,)]
    return np.concatenate([each.astype(dtype) for each in kept or tensors], dim if kept else 0)


def _promoted(g: Site, pieces: Sequence[Value]) -> list[Value]:
    dtype = promotion.common_type(list(map(g.dtype, pieces)))
    return [g.cast(piece, dtype) for piece in pieces]


@aten("cat", _cat, "concat", "concatenate")
def cat(g: Site, tensors: Value, dim: int) -> Replacement:
    if not (pieces := named_pieces(tensors)):
        return g.ConcatFromSequence(tensors, axis=dim)
    pieces = _promoted(g, pieces)
    kept = [piece for piece in pieces if g.shape(piece) != (0,)]
    return g.Concat(*kept, axis=axis_of(g, kept[0], dim)) if kept else pieces[0]


def _directed_stack(name: str, least_rank: int, usual_axis: int) -> Rule:
    def reference(tensors: list[Array]) -> Array:
        raised = [np.array(each, ndmin=least_rank) for each in tensors]
        return _cat(raised, min(usual_axis, raised[0].ndim - 1))

    def convert(g: Site, tensors: Value) -> Replacement:
        if not (pieces := named_pieces(tensors)):
            raise Decline("the number of pieces to join varies")
        raised = [g.with_rank(each, least_rank) for each in _promoted(g, pieces)]
        return g.Concat(*raised, axis=min(usual_axis, g.rank(raised[0]) - 1))

    return aten(name, reference)(convert)


hstack, vstack = _directed_stack("hstack", 1, 1), _directed_stack("vstack", 2, 0)


def _stack(tensors: list[Array], dim: int) -> Array:
    return _cat([np.expand_dims(each, dim) for each in tensors], dim)


@aten("stack", _stack)
def stack(g: Site, tensors: Value, dim: int) -> Replacement:
    if not (pieces := named_pieces(tensors)):
        return g.ConcatFromSequence(tensors, axis=dim, new_axis=1)
    return g.stack(_promoted(g, pieces), positive_axis(dim, g.rank(pieces[0]) + 1))

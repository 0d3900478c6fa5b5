"""Operators that ask for a shape, change it, or pick elements."""

import functools
import math

import numpy as np

from opwright.graph.builder import Decline, Value
from opwright.graph.facts import is_sequence
from opwright.graph.matching import integer_in
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.shapes import END, positive_axis, require
from opwright.rewrites.engine.rule import Replacement, Rule, Site
from opwright.rewrites.recognize.aten.table import aten
from opwright.rewrites.recognize.sequences.lists import named_pieces


def axis_of(g: Site, x: Value, dim: int) -> int:
    """Counted from the start where the rank is known, because early opsets need that."""
    return dim if g.shape(x) is None else positive_axis(dim, max(g.rank(x), 1))


def length_of(g: Site, sizes: Value) -> int:
    if not isinstance(length := g.dim(sizes, 0), int):
        raise Decline(f"the length of {sizes.name!r} varies")
    return length


@aten("size", lambda x, dim: np.array(x.shape if dim is None else x.shape[dim], np.int64))
def size(g: Site, x: Value, dim: int | None) -> Replacement:
    return g.Shape(x) if dim is None else g.Gather(g.Shape(x), axis_of(g, x, dim))


@aten("dim", lambda x: np.array(x.ndim, np.int64))
def dim_count(g: Site, x: Value) -> Replacement:
    return g.Size(g.Shape(x)) if g.shape(x) is None else g.const(g.rank(x))


@aten("numel", lambda x: np.array(x.size, np.int64))
def numel(g: Site, x: Value) -> Replacement:
    return g.Size(x)


@aten("view", lambda x, shape: x.reshape(shape.tolist()), "reshape", "_unsafe_view")
def view(g: Site, x: Value, shape: Value) -> Replacement:
    return g.reshape(x, g.vector(shape))


@aten("view_as", lambda x, other: x.reshape(other.shape), "reshape_as")
def view_as(g: Site, x: Value, other: Value) -> Replacement:
    return g.reshape(x, g.Shape(other))


def _flatten(x: Array, first: int, last: int) -> Array:
    shape = x.shape or (1,)
    start, stop = positive_axis(first, len(shape)), positive_axis(last, len(shape)) + 1
    return x.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


@aten("flatten", _flatten)
def flatten(g: Site, x: Value, start_dim: int, end_dim: int) -> Replacement:
    if (rank := g.rank(x)) == 0:
        return g.Reshape(x, [1])
    start, stop = positive_axis(start_dim, rank), positive_axis(end_dim, rank) + 1
    require(start < stop, "the first axis comes after the last")
    sizes = [g.size(x, axis) for axis in range(rank)]
    joined = functools.reduce(g.Mul, sizes[start:stop])
    return g.reshape(x, g.Concat(*sizes[:start], joined, *sizes[stop:], axis=0))


def _unflatten(x: Array, dim: int, sizes: Array) -> Array:
    axis = positive_axis(dim, x.ndim)
    # A size of -1 follows from this axis alone, even if another is empty.
    parts = np.broadcast_to(0, x.shape[axis]).reshape(sizes).shape
    return x.reshape(*x.shape[:axis], *parts, *x.shape[axis + 1 :])


@aten("unflatten", _unflatten)
def unflatten(g: Site, x: Value, dim: int, sizes: Value) -> Replacement:
    parts = [g.size(x, axis) for axis in range(g.rank(x))]
    parts[axis_of(g, x, dim)] = g.vector(sizes)
    return g.reshape(x, g.Concat(*parts, axis=0))


@aten("unsqueeze", np.expand_dims)
def unsqueeze(g: Site, x: Value, dim: int) -> Replacement:
    return g.Unsqueeze(x, [positive_axis(dim, g.rank(x) + 1)])


def _squeeze(x: Array, dims: list[int] | None) -> Array:
    return x.squeeze(dims if dims is None else tuple(i for i in dims if x.ndim and x.shape[i] == 1))


@aten("squeeze", _squeeze)
def squeeze(g: Site, x: Value, dims: list[int] | None) -> Replacement:
    if dims is None:
        return g.Squeeze(x)
    axes = sorted(axis_of(g, x, dim) for dim in dims) if g.rank(x) else []
    if all(isinstance(g.dim(x, axis), int) for axis in axes):
        axes = [axis for axis in axes if g.dim(x, axis) == 1]
        return g.Squeeze(x, axes) if axes else x
    # The rank varies: an axis goes only on the runs in which its size is 1.
    shape, is_named = g.Shape(x), np.isin(np.arange(g.rank(x)), axes)
    return g.reshape(x, g.Compress(shape, g.Not(g.And(g.Equal(shape, 1), is_named)), axis=0))


@aten("permute", np.transpose)
def permute(g: Site, x: Value, dims: list[int]) -> Replacement:
    order = [positive_axis(dim, len(dims)) for dim in dims]
    require(len(set(order)) == len(order), "an axis is repeated")
    return g.Transpose(x, perm=order) if order else x


def swap_axes(g: Site, x: Value, first: int, second: int) -> Value:
    order = list(range(g.rank(x)))
    first, second = axis_of(g, x, first), axis_of(g, x, second)
    if first == second:
        return x
    order[first], order[second] = second, first
    return g.Transpose(x, perm=order)


@aten("transpose", lambda x, a, b: x.swapaxes(a, b) if x.ndim else x, "swapaxes", "swapdims")
def transpose(g: Site, x: Value, dim0: int, dim1: int) -> Replacement:
    return swap_axes(g, x, dim0, dim1)


@aten("t", np.transpose, "numpy_T")
def reverse_axes(g: Site, x: Value) -> Replacement:
    return g.Transpose(x, perm=list(range(g.rank(x)))[::-1]) if g.rank(x) > 1 else x


def _expand(x: Array, sizes: Array) -> Array:
    current = (1,) * (len(sizes) - x.ndim) + x.shape
    return np.broadcast_to(x, np.where(sizes == -1, current, sizes).astype(np.int64)).copy()


@aten("expand", _expand, "broadcast_to")
def expand(g: Site, x: Value, sizes: Value) -> Replacement:
    # To keep an axis's size, PyTorch takes -1 and ONNX takes 1.
    result = g.Expand(x, g.Abs(g.vector(sizes)))
    # onnxruntime's optimiser may drop an Expand that only takes a size of 1 to 0.
    if (known := g.constant(sizes)) is not None and len(axes := np.flatnonzero(known == 0)):
        return g.Slice(result, 0 * axes, 0 * axes, axes)
    return result


@aten("expand_as", lambda x, other: np.broadcast_to(x, other.shape).copy())
def expand_as(g: Site, x: Value, other: Value) -> Replacement:
    return g.Expand(x, g.Shape(other))


@aten("repeat", lambda x, repeats: np.tile(x, repeats.tolist()))
def repeat(g: Site, x: Value, repeats: Value) -> Replacement:
    rank = length_of(g, repeats)
    require(rank >= g.rank(x), "there are fewer repeats than axes")
    return g.Tile(g.with_rank(x, rank), g.vector(repeats))


def _slice(x: Array, start: Array | None, end: Array | None, step: Array, dim: int) -> Array:
    require(step > 0, "the step must be positive")
    bounds = slice(*(each if each is None else each.item() for each in (start, end, step)))
    return np.take(x, np.arange(x.shape[dim])[bounds], dim)


@aten("slice", _slice)
def slice_axis(
    g: Site, x: Value, start: Value | None, end: Value | None, step: Value, dim: int = 0
) -> Replacement:
    if is_sequence(x):
        raise Decline("it slices a list of tensors")
    defaults = ((start, 0), (end, END), (step, 1))
    first, last, stride = (
        g.const([usual]) if each is None else g.vector(each) for each, usual in defaults
    )
    if [integer_in(each) for each in (first, last, stride)] == [0, END, 1]:
        return x
    stride = g.require(g.Greater(stride, 0), stride, "only a positive step is supported")
    return g.Slice(x, first, last, [axis_of(g, x, dim)], stride)


def _narrow(x: Array, dim: int, start: Array, length: Array) -> Array:
    first = start.item() + x.shape[dim] * (start.item() < 0)
    require(0 <= first <= first + length <= x.shape[dim], "the range is outside the axis")
    return np.take(x, np.arange(first, first + length.item()), dim)


@aten("narrow", _narrow)
def narrow(g: Site, x: Value, dim: int, start: Value, length: Value) -> Replacement:
    axis, start = axis_of(g, x, dim), g.vector(start)
    total = g.size(x, axis)
    first = g.Add(start, g.Mul(total, g.cast(g.Less(start, 0), dtypes.INT64)))
    last = g.Add(first, g.vector(length))
    is_outside = g.Or(g.Or(g.Less(first, 0), g.Less(last, first)), g.Less(total, last))
    return g.Slice(
        x, first, g.require(g.Not(is_outside), last, "the range is outside the axis"), [axis]
    )


@aten("select", lambda x, dim, index: np.take(x, index.item(), dim))
def select(g: Site, x: Value, dim: int, index: Value) -> Replacement:
    return g.Gather(x, g.scalar(index), axis=axis_of(g, x, dim))


@aten("index_select", lambda x, dim, index: np.take(x, index.reshape(-1), dim))
def index_select(g: Site, x: Value, dim: int, index: Value) -> Replacement:
    return g.Gather(x, g.vector(index), axis=axis_of(g, x, dim))


def _gather(x: Array, dim: int, index: Array) -> Array:
    places: list[Array] = list(np.indices(index.shape, sparse=True))
    places[dim] = index
    return np.asarray(x[tuple(places)])


@aten("gather", _gather)
def gather(g: Site, x: Value, dim: int, index: Value) -> Replacement:
    return g.GatherElements(x, index, axis=axis_of(g, x, dim))


def _index(x: Array, indices: list[Array | None]) -> Array:
    return np.asarray(x[tuple(slice(None) if each is None else each for each in indices)])


@aten("index", _index)
def index_with_tensors(g: Site, x: Value, indices: Value) -> Replacement:
    given = named_pieces(indices) or ()
    chosen = [(axis, each) for axis, each in enumerate(given) if each is not None]
    if len(given) == len(chosen) == 1 and g.dtype(given[0]) == dtypes.BOOL and g.rank(given[0]):
        return g.GatherND(x, g.Transpose(g.NonZero(given[0]), perm=[1, 0]))
    if not chosen or any(g.dtype(each) not in (dtypes.INT32, dtypes.INT64) for _, each in chosen):
        raise Decline("its indices are not a fixed list of integer tensors")
    if len(chosen) == 1:
        return g.Gather(x, chosen[0][1], axis=chosen[0][0])
    if len(chosen) != len(given):
        raise Decline("it has several index tensors that do not start at the first axis")
    columns = [g.cast(each, dtypes.INT64) for each in given]
    shape = g.Shape(functools.reduce(g.Add, columns))
    return g.GatherND(x, g.stack([g.Expand(column, shape) for column in columns], -1))


def _triangle(name: str, is_upper: bool) -> Rule:
    def convert(g: Site, x: Value, diagonal: Value) -> Replacement:
        if g.opset >= 14:
            return g.Trilu(x, diagonal, upper=int(is_upper))
        kept = triangle_mask(g, g.size(x, -2), g.size(x, -1), diagonal, is_upper)
        return g.Where(kept, x, 0)

    function = np.triu if is_upper else np.tril
    return aten(name, lambda x, k: function(x, k.item()))(convert)


def triangle_mask(
    g: Site, rows: Value, columns: Value, diagonal: Value | None, is_upper: bool
) -> Value:
    row, column = (g.Range(0, g.scalar(count), 1) for count in (rows, columns))
    edge = g.Unsqueeze(row if diagonal is None else g.Add(row, diagonal), [1])
    return g.Not(g.Less(column, edge) if is_upper else g.Greater(column, edge))


RULES = [_triangle("tril", is_upper=False), _triangle("triu", is_upper=True)]

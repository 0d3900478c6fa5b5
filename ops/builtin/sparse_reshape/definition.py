"""What SparseReshape means."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.graph.indexing import (
    at_least_one,
    count_true,
    flat_indices,
    forbid,
    positions,
    strides_and_size,
)
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

_WRONG_RANK = "shape must have one size for each column of indices"
_NEGATIVE = "sizes cannot be negative, bar a single -1 in new_shape"
_AMBIGUOUS = "a size of -1 cannot be inferred beside a size of 0"
_WRONG_SIZE = "shape and new_shape hold different numbers of elements"
_NO_ROOM = "an empty shape cannot have entries"


def _check_ranks(indices: int, shape: int, new_shape: int) -> None:
    require(indices == 2, "indices must be a matrix, but its rank is {}", indices)
    require(shape == new_shape == 1, "shape and new_shape must be vectors")


def _strides(shape: Array) -> Array:
    return np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.int64)


def reference(indices: Array, shape: Array, new_shape: Array) -> tuple[Array, Array]:
    """The indices and the shape of a sparse tensor after a reshape, as in TensorFlow.

    One size in `new_shape` may be -1, and is then inferred. Entries keep their order.
    """
    _check_ranks(indices.ndim, shape.ndim, new_shape.ndim)
    require(len(shape) == indices.shape[1], _WRONG_RANK)
    is_free = new_shape == -1
    require(np.all(shape >= 0) and np.all(new_shape >= -1) and is_free.sum() <= 1, _NEGATIVE)
    size, fixed = shape.prod(), new_shape[~is_free].prod()
    require(fixed > 0 or not is_free.any(), _AMBIGUOUS)
    new_shape = np.where(is_free, size // max(fixed, 1), new_shape)
    require(new_shape.prod() == size, _WRONG_SIZE)
    if np.array_equal(shape, new_shape):
        return indices, new_shape
    require(size > 0 or len(indices) == 0, _NO_ROOM)
    rest, result = indices @ _strides(shape), np.empty((len(indices), len(new_shape)), np.int64)
    for axis, stride in enumerate(_strides(new_shape)):
        remainder = np.fmod(rest, stride)
        result[:, axis], rest = (rest - remainder) // stride, remainder
    return result, new_shape


def shapes(indices: Spec, shape: Spec, new_shape: Spec) -> list[Shape]:
    _check_ranks(len(indices.shape), len(shape.shape), len(new_shape.shape))
    return [(indices.shape[0], new_shape.shape[0]), new_shape.shape]


def decompose(g: Builder, indices: Value, shape: Value, new_shape: Value) -> list[Value]:
    g.require_opset(11)
    shape = g.require(g.Equal(g.size(indices, 1), g.size(shape, 0)), shape, _WRONG_RANK)
    strides, size = strides_and_size(g, forbid(g, g.Less(shape, 0), shape, _NEGATIVE))
    new_shape = _resolved(g, new_shape, size)
    new_strides, new_size = strides_and_size(g, new_shape)
    new_shape = g.require(g.Equal(size, new_size), new_shape, _WRONG_SIZE)
    is_same = _are_equal(g, shape, new_shape)
    has_room = g.Or(is_same, g.Or(g.Greater(size, 0), g.Equal(g.size(indices, 0), 0)))
    new_shape = g.require(has_room, new_shape, _NO_ROOM)
    # Each quotient still counts the axes before its own, which the one to its left holds.
    quotients = g.Div(flat_indices(g, indices, strides), at_least_one(g, new_strides))
    earlier = g.Slice(g.Pad(quotients, [0, 1, 0, 0]), [0], [-1], [1])
    result = g.Sub(quotients, g.Mul(earlier, new_shape))
    # An unchanged shape leaves the indices alone, even those that lie outside it.
    first = g.Mul(g.size(shape, 0), g.cast(g.Not(is_same), dtypes.INT64))
    columns = g.Add(positions(g, new_shape), first)
    return [g.Gather(g.Concat(indices, result, axis=1), columns, axis=1), new_shape]


def _resolved(g: Builder, new_shape: Value, size: Value) -> Value:
    """With the size that -1 stands for."""
    is_free = g.Less(new_shape, 0)
    free_count = count_true(g, is_free)
    is_wrong = g.Or(g.Less(new_shape, -1), g.Greater(free_count, 1))
    _, fixed = strides_and_size(g, forbid(g, is_wrong, g.Abs(new_shape), _NEGATIVE))
    fixed = g.require(g.Or(g.Greater(fixed, 0), g.Equal(free_count, 0)), fixed, _AMBIGUOUS)
    return g.Where(is_free, g.Div(size, at_least_one(g, fixed)), new_shape)


def _are_equal(g: Builder, first: Value, second: Value) -> Value:
    """For two shapes of any lengths. No size is -1, so it marks where each ends."""
    one_way, other_way = (
        g.Concat(first, [-1], second, axis=0),
        g.Concat(second, [-1], first, axis=0),
    )
    return g.Equal(count_true(g, g.Not(g.Equal(one_way, other_way))), 0)


def samples(random: np.random.Generator) -> Iterator[Sample]:
    indices = random.integers(0, [2, 3, 4], (9, 3))
    yield Sample(indices, [2, 3, 4], [6, 4])
    yield Sample(indices, [2, 3, 4], [2, -1, 1, 2])
    yield Sample(indices, [2, 3, 4], [-1])
    yield Sample(indices - 7, [2, 3, 4], [4, 3, 2])
    yield Sample(indices + 7, [2, 3, 4], [2, -1, 4])
    yield Sample([[2**31 - 2, 2**31]], [2**31 - 1, 2**31 + 1], [-1, 3])
    yield Sample(indices[:0], [2, 0, 4], [5, 0])
    yield Sample(indices, [6, 4], [24], raises=_WRONG_RANK)
    yield Sample(indices, [2, 3, 4], [-1, -1], raises=_NEGATIVE)
    yield Sample(indices, [2, 3, 4], [-1, 0], raises=_AMBIGUOUS)
    yield Sample(indices, [2, 3, 4], [5, -1], raises=_WRONG_SIZE)
    yield Sample(indices, [2, 0, 4], [0], raises=_NO_ROOM)


SPARSE_RESHAPE = define_op(
    "SparseReshape",
    inputs={"indices": np.int64, "shape": np.int64, "new_shape": np.int64},
    outputs={"output_indices": np.int64, "output_shape": np.int64},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    samples=samples,
)

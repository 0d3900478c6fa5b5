"""What SparseToDense means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.graph import indexing
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.define import define_op
from opwright.ops.record import Sample, Scalar
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

_WRONG_RANK = "output_shape must have one size for each column of indices"
_WRONG_COUNT = "values must be a scalar or have one element for each index"
_OUT_OF_BOUNDS = "an index is out of bounds"
_OUT_OF_ORDER = "an index is repeated or out of order"


def _check_ranks(indices: int, output_shape: int, values: int) -> None:
    require(indices <= 2, "indices must be a scalar, a vector or a matrix, not rank {}", indices)
    require(output_shape == 1, "output_shape must be a vector, but its rank is {}", output_shape)
    require(values <= 1, _WRONG_COUNT)


def reference(
    indices: Array,
    output_shape: Array,
    values: Array,
    default_value: Array,
    *,
    validate_indices: int = 1,
) -> Array:
    """A tensor that holds `values` at `indices` and `default_value` elsewhere, as in TensorFlow.

    A scalar `values` goes to every index. An index out of bounds is an error, and with
    `validate_indices` so is one that is repeated or out of row-major order. Without it,
    the last of equal indices wins.
    """
    _check_ranks(indices.ndim, output_shape.ndim, values.ndim)
    indices = indices if indices.ndim == 2 else indices.reshape(-1, 1)
    require(len(output_shape) == indices.shape[1], _WRONG_RANK)
    require(values.ndim == 0 or len(values) == len(indices), _WRONG_COUNT)
    require(np.all((indices >= 0) & (indices < output_shape)), _OUT_OF_BOUNDS)
    dense = np.full(output_shape, default_value, values.dtype)
    places = indices @ (np.array(dense.strides, np.int64) // dense.itemsize)
    require(not validate_indices or np.all(np.diff(places) > 0), _OUT_OF_ORDER)
    dense.reshape(-1)[places] = values
    return dense


def shapes(
    indices: Spec, output_shape: Spec, values: Spec, default_value: Spec, *, validate_indices: int
) -> list[Shape]:
    _check_ranks(len(indices.shape), len(output_shape.shape), len(values.shape))
    if output_shape.value is not None:
        return [tuple(output_shape.value.tolist())]
    (rank,) = output_shape.shape
    return [(None,) * rank if isinstance(rank, int) else None]


def decompose(
    g: Builder,
    indices: Value,
    output_shape: Value,
    values: Value,
    default_value: Value,
    *,
    validate_indices: int,
) -> Value:
    g.require_opset(11)
    if g.rank(indices) < 2:
        indices = g.Reshape(indices, [-1, 1])
    has_rank = g.Equal(g.size(indices, 1), g.size(output_shape, 0))
    shape = g.require(has_rank, output_shape, _WRONG_RANK)
    shape = indexing.forbid(g, indexing.outside(g, indices, shape), shape, _OUT_OF_BOUNDS)
    strides, _ = indexing.strides_and_size(g, shape)
    places = g.Squeeze(indexing.flat_indices(g, indices, strides), [1])
    if validate_indices:
        shape = indexing.forbid(g, g.Less(indexing.steps(g, places), 1), shape, _OUT_OF_ORDER)
    if g.rank(values) == 0:
        values, numbers = g.Reshape(values, [1]), g.Expand(1, g.size(indices, 0))
    else:
        shape = g.require(g.Equal(g.size(values, 0), g.size(indices, 0)), shape, _WRONG_COUNT)
        numbers = g.Add(indexing.positions(g, indices), 1)
    # Reshape gives a size of 0 another meaning, so empty axes come last, from the Expand.
    padded = indexing.at_least_one(g, shape)
    blank = g.Reshape(g.Expand(0, padded), [-1])
    # onnxruntime's ScatterND writes from several threads, and the last of equal indices must win.
    sources = g.Expand(g.Reshape(g.ScatterElements(blank, places, numbers), padded), shape)
    return indexing.pick(g, values, default_value, sources)


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    from opwright.models.inputs import random_array

    values, default, one = (random_array(random, shape, dtype) for shape in ((3,), (), ()))
    indices = np.array([[0, 1], [0, 3], [2, 0]])
    yield Sample(indices, [3, 4], values, default)
    if dtype not in (dtypes.FLOAT32, dtypes.STRING):  # the rest is the same for every dtype
        return
    yield Sample(indices[::-1], [3, 4], values, default, validate_indices=0)
    yield Sample([1, 2, 5], [7], one, default)
    yield Sample(2, [3], one, default)
    yield Sample(indices[:0], [2, 2], values[:0], default)
    yield Sample(indices[:0], [2, 0], values[:0], default)
    yield Sample(indices, [3, 3], values, default, raises=_OUT_OF_BOUNDS)
    yield Sample(indices[::-1], [3, 4], values, default, raises=_OUT_OF_ORDER)
    yield Sample(indices, [12], values, default, raises=_WRONG_RANK)
    yield Sample(indices, [3, 4], values[:1], default, raises=_WRONG_COUNT)


SPARSE_TO_DENSE = define_op(
    "SparseToDense",
    inputs={
        "indices": np.int64,
        "output_shape": np.int64,
        "values": "T",
        "default_value": Scalar("T"),
    },
    outputs={"dense": "T"},
    types={"T": (*dtypes.NUMBERS_AND_BOOL, dtypes.STRING)},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    samples=samples,
)

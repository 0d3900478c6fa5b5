"""What SparseSegmentSum, SparseSegmentMean and SparseSegmentSqrtN mean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from opwright.graph.indexing import forbid, outside, steps
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.define import define_op
from opwright.ops.record import Op, Sample, Scalar
from opwright.ops.shapes import END, Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

_UNPAIRED = "indices and segment_ids differ in length"
_BAD_INDEX = "an index is out of range"
_BAD_SEGMENT = "a segment id is out of range"
_UNSORTED = "segment ids are not increasing"
_DOC = """The {} of each segment of the rows `data[indices]`, as in TensorFlow.

`segment_ids` is sorted and names the segment of each index. There are `num_segments` segments, or
as many as the last id needs, and one without rows is zero.
"""


def _check_ranks(data: int, indices: int, segment_ids: int) -> None:
    require(data > 0, "data cannot be a scalar")
    require(indices == segment_ids == 1, "indices and segment_ids must be vectors")


def _accumulator(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else dtype


def shapes(data: Spec, indices: Spec, segment_ids: Spec, num_segments: Spec | None) -> list[Shape]:
    _check_ranks(len(data.shape), len(indices.shape), len(segment_ids.shape))
    known = None if num_segments is None else num_segments.value
    return [(None if known is None else known.item(), *data.shape[1:])]


def _segment_count(
    g: Builder, data: Value, indices: Value, segment_ids: Value, num_segments: Value | None
) -> Value:
    """As a vector of one, once the inputs have passed their checks."""
    if num_segments is None:
        count = g.Add(g.Gather(g.Concat([-1], segment_ids, axis=0), [-1]), 1)
    else:
        count = g.Reshape(num_segments, [1])
    count = g.require(g.Equal(g.size(indices, 0), g.size(segment_ids, 0)), count, _UNPAIRED)
    count = forbid(g, outside(g, indices, g.size(data, 0)), count, _BAD_INDEX)
    count = forbid(g, g.Less(steps(g, segment_ids), 0), count, _UNSORTED)
    return forbid(g, outside(g, segment_ids, count), count, _BAD_SEGMENT)


def _add_up(g: Builder, rows: Value, segment_ids: Value, count: Value) -> Value:
    """The sum of each segment of a matrix's rows.

    Before opset 16 this takes a running sum, which is inexact, or padding, which is quadratic.
    """
    zeros = g.Expand(g.const(0, g.dtype(rows)), g.Concat(count, g.size(rows, 1), axis=0))
    places = g.Expand(g.Unsqueeze(segment_ids, [1]), g.Shape(rows))
    return g.ScatterElements(zeros, places, rows, reduction="add")


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    from opwright.models.inputs import random_array

    data, none = random_array(random, (5, 2, 3), dtype), np.zeros(0, np.int64)
    yield Sample(data, [4, 0, 0, 2, 1], [1, 1, 1, 3, 4])
    if dtype != dtypes.FLOAT32:  # the rest is the same for every dtype
        return
    yield Sample(data[:, 0, 0], [3, 1], [0, 0], 3)
    yield Sample(data, none, none)
    yield Sample(data, [0, 1], [0], raises=_UNPAIRED)
    yield Sample(data, [0, -1], [0, 0], raises=_BAD_INDEX)
    yield Sample(data, [0, 1], [1, 0], raises=_UNSORTED)
    yield Sample(data, [0, 1], [0, 2], 2, raises=_BAD_SEGMENT)


def _define(name: str, summary: str, power: float, types: Sequence[DType]) -> Op:
    """An op that divides each sum by the segment's size to the given power."""

    def reference(
        data: Array, indices: Array, segment_ids: Array, num_segments: Array | None = None
    ) -> Array:
        _check_ranks(data.ndim, indices.ndim, segment_ids.ndim)
        require(len(indices) == len(segment_ids), _UNPAIRED)
        require(np.all((indices >= 0) & (indices < len(data))), _BAD_INDEX)
        require(np.all(np.diff(segment_ids) >= 0), _UNSORTED)
        count = int(segment_ids.max(initial=-1) + 1 if num_segments is None else num_segments)
        require(np.all((segment_ids >= 0) & (segment_ids < count)), _BAD_SEGMENT)
        sums = np.zeros((count, *data.shape[1:]), _accumulator(data.dtype))
        np.add.at(sums, segment_ids, data[indices].astype(sums.dtype))
        if power:
            sizes = np.maximum(np.bincount(segment_ids, minlength=count), 1).astype(sums.dtype)
            sums = (sums.T / sizes**power).T
        return sums.astype(data.dtype)

    def decompose(
        g: Builder, data: Value, indices: Value, segment_ids: Value, num_segments: Value | None
    ) -> Value:
        g.require_opset(16)
        count = _segment_count(g, data, indices, segment_ids, num_segments)
        dtype = _accumulator(g.dtype(data))
        rows = g.cast(g.Gather(g.Flatten(data, axis=1), indices), dtype)
        sums = _add_up(g, rows, segment_ids, count)
        if power:
            ones = g.Expand([[1]], g.Concat(g.Shape(indices), [1], axis=0))
            sizes = g.Max(g.cast(_add_up(g, ones, segment_ids, count), dtype), 1)
            sums = g.Div(sums, sizes if power == 1 else g.Sqrt(sizes))
        shape = g.Concat(count, g.Slice(g.Shape(data), [1], [END], [0]), axis=0)
        return g.Reshape(g.cast(sums, g.dtype(data)), shape, allowzero=1)

    reference.__doc__ = _DOC.format(summary)
    return define_op(
        name,
        inputs={
            "data": "T",
            "indices": np.int64,
            "segment_ids": np.int64,
            "num_segments": Scalar(np.int64),
        },
        outputs={"output": "T"},
        types={"T": types},
        reference=reference,
        shapes=shapes,
        decompose=decompose,
        samples=samples,
    )


SPARSE_SEGMENT_SUM = _define("SparseSegmentSum", "sum", 0, (*dtypes.INTEGERS, *dtypes.FLOATS))
SPARSE_SEGMENT_MEAN = _define("SparseSegmentMean", "mean", 1, dtypes.FLOATS)
SPARSE_SEGMENT_SQRT_N = _define(
    "SparseSegmentSqrtN", "sum over the square root of the size", 0.5, dtypes.FLOATS
)

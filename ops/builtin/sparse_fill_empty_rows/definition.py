"""What SparseFillEmptyRows means."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from opwright.graph.indexing import forbid, outside, pick, positions, require_rank
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.define import define_op
from opwright.ops.record import Sample, Scalar
from opwright.ops.shapes import Shape, Spec, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value

# The kernel shares these checks.


def check_ranks(indices: int, values: int, dense_shape: int) -> None:
    require(indices == 2, "indices must be a matrix, but its rank is {}", indices)
    require(values == 1, "values must be a vector, but its rank is {}", values)
    require(dense_shape == 1, "dense_shape must be a vector, but its rank is {}", dense_shape)


def check_sizes(entries: int, sparse_rank: int, values: int, dense_shape: Array) -> None:
    require(entries == values, "there are {} indices but {} values", entries, values)
    require(dense_shape.size > 0, "dense_shape cannot be empty")
    require(sparse_rank > 0, "indices must have a column")
    require(dense_shape[0] >= 0, "dense_shape cannot have {} rows", dense_shape[0])


def check_row(entry: int, row: int, row_count: int) -> None:
    is_inside = 0 <= row < row_count
    require(is_inside, "indices({}, 0) is invalid: row {} of {}", entry, row, row_count)


def reference(
    indices: Array, values: Array, dense_shape: Array, default_value: Array
) -> tuple[Array, ...]:
    """A sparse tensor with `default_value` at the start of each empty row, as in TensorFlow.

    Entries come out sorted by row and keep their order within a row. `empty_row_indicator` marks
    the rows that were empty, and `reverse_index_map` says where each input entry went. A row
    outside `dense_shape[0]` is an error; the other columns are not checked.
    """
    check_ranks(indices.ndim, values.ndim, dense_shape.ndim)
    check_sizes(len(indices), indices.shape[1], len(values), dense_shape)
    rows, row_count = indices[:, 0], dense_shape[0]
    for entry in np.flatnonzero((rows < 0) | (rows >= row_count)):
        check_row(int(entry), rows[entry], row_count)
    is_empty = np.bincount(rows, minlength=row_count) == 0
    added = np.zeros((np.count_nonzero(is_empty), indices.shape[1]), np.int64)
    added[:, 0] = np.flatnonzero(is_empty)
    all_indices = np.concatenate([indices, added])
    all_values = np.concatenate([values, np.repeat(default_value, len(added))])
    order = np.argsort(all_indices[:, 0], kind="stable")
    return all_indices[order], all_values[order], is_empty, np.argsort(order)[: len(rows)]


def shapes(indices: Spec, values: Spec, dense_shape: Spec, default_value: Spec) -> list[Shape]:
    check_ranks(len(indices.shape), len(values.shape), len(dense_shape.shape))
    known = dense_shape.value
    row_count = int(known[0]) if known is not None and known.size and known[0] >= 0 else None
    return [(None, indices.shape[1]), (None,), (row_count,), indices.shape[:1]]


def decompose(
    g: Builder, indices: Value, values: Value, dense_shape: Value, default_value: Value
) -> list[Value]:
    g.require_opset(11)
    entry_count, rows = g.size(indices, 0), g.Gather(indices, 0, axis=1)
    # Every output depends on the number of rows, so it carries the checks.
    row_count = _checked_row_count(g, indices, values, dense_shape)
    row_count = forbid(g, outside(g, rows, row_count), row_count, "a row in indices is invalid")
    is_empty = g.ScatterElements(g.Expand(True, row_count), rows, g.Expand(False, entry_count))
    empty_rows = g.Squeeze(g.NonZero(is_empty), [0])
    is_first_column = g.cast(g.Equal(positions(g, indices, 1), 0), dtypes.INT64)
    added = g.Mul(g.Unsqueeze(empty_rows, [1]), is_first_column)
    # TopK breaks ties by position, which makes it a stable sort.
    all_rows = g.Concat(rows, empty_rows, axis=0)
    _, order = g.multi("TopK", 2, all_rows, g.Shape(all_rows), axis=0, largest=0)
    destinations = g.ScatterElements(order, order, positions(g, order))
    sources = g.Mul(g.Add(order, 1), g.cast(g.Less(order, entry_count), dtypes.INT64))
    return [
        g.Gather(g.Concat(indices, added, axis=0), order),
        pick(g, values, default_value, sources),
        is_empty,
        g.Slice(destinations, [0], entry_count, [0]),
    ]


def _checked_row_count(g: Builder, indices: Value, values: Value, dense_shape: Value) -> Value:
    sizes = require_rank(g, dense_shape, 1, dense_shape, "dense_shape must be a vector")
    sizes = require_rank(g, indices, 2, sizes, "indices must be a matrix")
    sizes = require_rank(g, values, 1, sizes, "values must be a vector")
    sizes = g.require(g.Greater(g.size(dense_shape, 0), 0), sizes, "dense_shape cannot be empty")
    is_paired = g.Equal(g.size(indices, 0), g.size(values, 0))
    count = g.require(is_paired, g.Gather(sizes, [0]), "indices and values differ in length")
    return g.require(g.Greater(count, -1), count, "dense_shape cannot have a negative size")


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    from opwright.models.inputs import random_array

    def sample(rows: list[int], row_count: int, rank: int = 2) -> list[Array]:
        indices = random.integers(0, 9, (len(rows), rank))
        indices[:, 0] = rows
        values, default = (random_array(random, shape, dtype) for shape in ((len(rows),), ()))
        return [indices, values, np.array([row_count, *[9] * (rank - 1)]), default]

    yield Sample(*sample([0, 1, 1, 1, 3, 3], 5))
    yield Sample(*sample([4, 1, 4, 2, 1, 4], 7, rank=3))
    if dtype not in (dtypes.FLOAT32, dtypes.STRING):  # the rest is the same for every dtype
        return
    yield Sample(*sample([0, 1, 2], 3, rank=1))
    yield Sample(*sample([], 3))
    yield Sample(*sample([], 0))
    yield Sample(*sample([0, 3], 3), raises="indices(1, 0) is invalid: row 3 of 3")
    yield Sample(*sample([1, -1], 3), raises="indices(1, 0) is invalid: row -1 of 3")
    yield Sample(*sample([0], 0), raises="indices(0, 0) is invalid: row 0 of 0")
    yield Sample(*sample([], -1), raises="dense_shape cannot have -1 rows")
    indices, values, shape, default = sample([0, 1], 2)
    yield Sample(indices, values[:1], shape, default, raises="there are 2 indices but 1 values")
    yield Sample(indices, values, shape[:0], default, raises="dense_shape cannot be empty")
    yield Sample(indices[:, :0], values, shape, default, raises="indices must have a column")
    yield Sample(indices[0], values, shape, default, raises="indices must be a matrix")
    yield Sample(indices, values[None], shape, default, raises="values must be a vector")
    yield Sample(indices, values, shape[0], default, raises="dense_shape must be a vector")
    yield Sample(indices, values, shape, values, raises="default_value must be a scalar")


SPARSE_FILL_EMPTY_ROWS = define_op(
    "SparseFillEmptyRows",
    inputs={
        "indices": np.int64,
        "values": "T",
        "dense_shape": np.int64,
        "default_value": Scalar("T"),
    },
    outputs={
        "output_indices": np.int64,
        "output_values": "T",
        "empty_row_indicator": bool,
        "reverse_index_map": np.int64,
    },
    types={"T": (*dtypes.NUMBERS_AND_BOOL, dtypes.STRING)},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.sparse_fill_empty_rows.cpu:sparse_fill_empty_rows",
    cuda="opwright.ops.builtin.sparse_fill_empty_rows.cuda:sparse_fill_empty_rows",
    samples=samples,
    moves_bits=True,
)

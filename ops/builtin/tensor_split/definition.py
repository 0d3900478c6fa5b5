"""What TensorSplit means."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.ops.shapes import END, Dim, Shape, Spec, positive_axis, require

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value


def check_cuts(rank: int, size: int, first: int, num_outputs: int) -> None:
    """Shared with the kernel. `first` is the first element of the cuts, if they have one."""
    require(rank <= 1, "cuts must be a count or a list of indices, but its rank is {}", rank)
    count = size + 1 if rank else first
    require(count == num_outputs, "the cuts make {} pieces, expected {}", count, num_outputs)


def reference(x: Array, cuts: Array, *, axis: int = 0, num_outputs: int) -> list[Array]:
    """`x` cut along `axis`, as by `torch.tensor_split` and `numpy.array_split`.

    A scalar `cuts` is a count of pieces, of which the first few take the remainder, one element
    each. A list of k indices gives k + 1 Python slices between neighbouring indices, so indices
    may be negative or out of range, and decreasing ones make pieces overlap.
    """
    check_cuts(cuts.ndim, cuts.size, cuts.flat[0] if cuts.size else 0, num_outputs)
    return np.array_split(x, cuts.tolist(), positive_axis(axis, x.ndim))


def row_inputs(x: Spec, cuts: Spec, *, axis: int, num_outputs: int) -> list[str]:
    return ["x"] if axis in (-1, len(x.shape) - 1) else []


def piece_ranges(length: int, cuts: Array) -> list[range]:
    if cuts.ndim == 0:
        size, remainder = divmod(length, int(cuts))
        edges = [piece * size + min(piece, remainder) for piece in range(int(cuts) + 1)]
    else:
        edges = [0, *cuts.tolist(), length]
    return [range(length)[start:stop] for start, stop in itertools.pairwise(edges)]


def shapes(x: Spec, cuts: Spec, *, axis: int, num_outputs: int) -> list[Shape]:
    axis = positive_axis(axis, len(x.shape))
    length = x.shape[axis]
    sizes: Sequence[Dim] = [None] * num_outputs
    if cuts.value is not None:
        first = cuts.value.flat[0] if cuts.value.size else 0
        check_cuts(cuts.value.ndim, cuts.value.size, first, num_outputs)
        if isinstance(length, int):
            sizes = [len(piece) for piece in piece_ranges(length, cuts.value)]
    return [(*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in sizes]


def decompose(g: Builder, x: Value, cuts: Value, *, axis: int, num_outputs: int) -> Sequence[Value]:
    known_cuts, length = g.constant(cuts), g.dim(x, axis)
    if known_cuts is not None and isinstance(length, int):
        sizes = [len(piece) for piece in piece_ranges(length, known_cuts)]
        if sum(sizes) == length:  # no overlap
            return g.split(x, sizes, axis, num_outputs)
    if g.rank(cuts) == 0:
        message = f"TensorSplit expects {num_outputs} sections"
        length_now = g.require(g.Equal(cuts, num_outputs), g.size(x, axis), message)
        # Piece i has floor((length + count - 1 - i) / count) elements.
        padded = g.Add(length_now, list(reversed(range(num_outputs))))
        return g.split(x, g.Div(padded, num_outputs), axis, num_outputs)
    if g.dim(cuts, 0) != num_outputs - 1:
        message = f"TensorSplit expects {num_outputs - 1} indices"
        cuts = g.require(g.Equal(g.size(cuts, 0), num_outputs - 1), cuts, message)
    edges = [g.Gather(cuts, [index]) for index in range(num_outputs - 1)]
    return [g.Slice(x, *bounds, [axis]) for bounds in itertools.pairwise([[0], *edges, [END]])]


def samples(random: np.random.Generator, dtype: DType) -> Iterator[Sample]:
    from opwright.models.inputs import random_array

    x = random_array(random, (2, 7, 3), dtype)
    yield Sample(x, 3, axis=1, num_outputs=3)
    yield Sample(x, 5, axis=-1, num_outputs=5)
    yield Sample(x, 1, num_outputs=1)
    yield Sample(x, [2, 5], axis=1, num_outputs=3)
    yield Sample(x, [5, 2, -1, 50, -50], axis=1, num_outputs=6)
    yield Sample(x, np.zeros(0, np.int64), num_outputs=1)
    yield Sample(x[:, :0], 2, axis=1, num_outputs=2)
    yield Sample(random_array(random, (37, 1001), dtype), 3, axis=1, num_outputs=3)
    yield Sample(x, 4, num_outputs=3, raises="the cuts make 4 pieces, expected 3")
    yield Sample(x, [[1]], num_outputs=2, raises="cuts must be a count or a list")
    yield Sample(x, 2, axis=3, num_outputs=2, raises="axis 3 is out of range")


TENSOR_SPLIT = define_op(
    "TensorSplit",
    inputs={"x": "T", "cuts": np.int64},
    outputs={"pieces": "T"},
    types={"T": (*dtypes.NUMBERS_AND_BOOL, dtypes.STRING)},
    reference=reference,
    shapes=shapes,
    decompose=decompose,
    cpu="opwright.ops.builtin.tensor_split.cpu:tensor_split",
    cuda="opwright.ops.builtin.tensor_split.cuda:tensor_split",
    samples=samples,
    moves_bits=True,
    row_inputs=row_inputs,
)

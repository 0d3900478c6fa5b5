"""Index arithmetic and run-time checks, for the decompositions of sparse ops."""

from __future__ import annotations

from typing import TYPE_CHECKING

from opwright.models import dtypes
from opwright.ops.shapes import END

if TYPE_CHECKING:
    from opwright.graph.builder import Builder, Value, ValueLike


def count_true(g: Builder, flags: Value) -> Value:
    """How many of the flags are true, as a scalar."""
    flags = g.Reshape(flags, [-1])
    if not (isinstance(size := g.dim(flags, 0), int) and size):
        flags = g.Concat(flags, [False], axis=0)  # OpenCV cannot reduce an empty axis
    return g.ReduceSum(g.cast(flags, dtypes.INT64), keepdims=0)


def forbid(g: Builder, faults: Value, value: Value, message: str) -> Value:
    """`value`, through a node that fails under the name `message` if any of `faults` is true."""
    return g.require(g.Equal(count_true(g, faults), 0), value, message)


def require_rank(g: Builder, subject: Value, rank: int, value: Value, message: str) -> Value:
    """`value`, after a run-time check of an unknown rank. Shape rules check known ranks."""
    if g.shape(subject) is not None:
        return value
    return g.require(g.Equal(g.Size(g.Shape(subject)), rank), value, message)


def outside(g: Builder, indices: Value, limit: Value) -> Value:
    return g.Or(g.Less(indices, 0), g.Not(g.Less(indices, limit)))


def at_least_one(g: Builder, sizes: Value) -> Value:
    return g.Add(sizes, g.cast(g.Equal(sizes, 0), dtypes.INT64))


def steps(g: Builder, vector: Value) -> Value:
    """How far each element lies above the one before it."""
    return g.Sub(g.Slice(vector, [1], [END], [0]), g.Slice(vector, [0], [-1], [0]))


def positions(g: Builder, value: Value, axis: int = 0) -> Value:
    """0, 1, 2 and so on, along an axis of `value`."""
    return g.Range(0, g.Squeeze(g.size(value, axis), [0]), 1)


def pick(g: Builder, values: Value, default: Value, sources: ValueLike) -> Value:
    """The default where a source is 0, and otherwise `values[source - 1]`.

    Concat and Gather take every dtype, strings too, which Where and Expand do not.
    """
    if g.dtype(values) == dtypes.BFLOAT16:
        g.require_opset(13)
    return g.Gather(g.Concat(g.Reshape(default, [1]), values, axis=0), sources)


def strides_and_size(g: Builder, shape: Value) -> tuple[Value, Value]:
    """The row-major strides of a shape, and its number of elements as a vector of one."""
    if isinstance(rank := g.dim(shape, 0), int):
        products = [g.const([1])]
        for axis in reversed(range(rank)):
            products.insert(0, g.Mul(products[0], g.Gather(shape, [axis])))
        table = g.Concat(*products, axis=0)
    else:  # onnxruntime's ReduceProd is exact only up to 2**53
        axes = positions(g, shape)
        firsts = g.Unsqueeze(g.Concat(axes, g.size(shape, 0), axis=0), [1])
        table = g.ReduceProd(g.Where(g.Less(axes, firsts), 1, shape), [1], keepdims=0)
    return g.Slice(table, [1], [END], [0]), g.Slice(table, [0], [1], [0])


def flat_indices(g: Builder, indices: Value, strides: Value) -> Value:
    """A column, with the row-major position of each row of `indices`."""
    return g.MatMul(indices, g.Unsqueeze(strides, [1]))

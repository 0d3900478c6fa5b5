"""Arithmetic on the sizes of axes, which writes nodes only for those that vary."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from opwright.graph.builder import Builder, Value, ValueLike
from opwright.models import dtypes

# A number, or a vector of one element that holds it at run time.
Size: TypeAlias = int | Value


def size_of(g: Builder, value: Value, axis: int) -> Size:
    size = g.dim(value, axis)
    return size if isinstance(size, int) else g.size(value, axis)


def product(g: Builder, sizes: Iterable[Size]) -> Size:
    sizes = list(sizes)
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    varying = [size for size in sizes if not isinstance(size, int)]
    if not varying or not fixed:
        return fixed
    total = functools.reduce(g.Mul, varying)
    return total if fixed == 1 else g.Mul(total, fixed)


def size_vector(g: Builder, sizes: Sequence[Size]) -> Value:
    if all(isinstance(size, int) for size in sizes):
        return g.const(sizes, dtypes.INT64)
    pieces = [g.const([size]) if isinstance(size, int) else size for size in sizes]
    return g.Concat(*pieces, axis=0) if len(pieces) > 1 else pieces[0]


def reshaped(g: Builder, value: Value, sizes: Sequence[Size]) -> Value:
    """The new shape is a constant if at most one size varies, which suits more runtimes."""
    if g.shape(value) == tuple(sizes):
        return value
    fixed = [size if isinstance(size, int) else -1 for size in sizes]
    is_constant = fixed.count(-1) <= 1 and 0 not in fixed
    return g.reshape(value, size_vector(g, fixed if is_constant else sizes))


def lengthened(g: Builder, value: Value, axis: int, extra: Size, fill: ValueLike) -> Value:
    """With `extra` more elements at the end of an axis."""
    sizes = [size_of(g, value, each) for each in range(g.rank(value))]
    sizes[axis] = extra
    filler = g.const(fill, g.dtype(value)) if not isinstance(fill, Value) else fill
    return g.Concat(value, g.Expand(filler, size_vector(g, sizes)), axis=axis)

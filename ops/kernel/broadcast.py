"""Broadcasting at any rank."""

from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.kernel.memory import copy, fill
from opwright.ops.kernel.native import jit
from opwright.ops.kernel.scope import Context, scratch
from opwright.ops.shapes import require


class Expansion(NamedTuple):
    """How to walk a tensor as if it had a larger shape, innermost axis first.

    Neighbouring axes that behave alike are merged, so the innermost run is as long as can be.
    """

    sizes: Array
    strides: Array


@jit
def size_from_end(shape: Array, distance: int) -> int:
    """The size of an axis counted from the last, which is 0. Missing axes have size 1."""
    return int(shape[shape.size - 1 - distance]) if distance < shape.size else 1


@jit
def broadcast_shape(ctx: Context, first: Array, second: Array) -> Array:
    shape = scratch(ctx, max(first.size, second.size), np.int64)
    for distance in range(shape.size):
        left, right = size_from_end(first, distance), size_from_end(second, distance)
        is_compatible = left == right or left == 1 or right == 1
        require(is_compatible, "sizes {} and {} do not broadcast", left, right)
        shape[shape.size - 1 - distance] = right if left == 1 else left
    return shape


@jit
def plan_expansion(ctx: Context, shape: Array, full_shape: Array) -> Expansion:
    capacity = full_shape.size + 2
    table = scratch(ctx, 2 * capacity, np.int64)
    sizes, strides = table[:capacity], table[capacity:]
    for axis in range(capacity):
        sizes[axis], strides[axis] = 1, 0
    count, stride = 0, 1
    for distance in range(full_shape.size):
        size = size_from_end(full_shape, distance)
        if size == 1:
            continue
        is_repeated = size_from_end(shape, distance) == 1
        if count == 0 or is_repeated != (strides[count - 1] == 0):
            strides[count] = 0 if is_repeated else stride
            count += 1
        sizes[count - 1] *= size
        stride *= 1 if is_repeated else size
    return Expansion(sizes[: max(count, 2)], strides[: max(count, 2)])


@jit
def source_index(expansion: Expansion, index: int) -> int:
    """Where the element at a flat index of the full shape comes from."""
    result = 0
    for axis in range(expansion.sizes.size):
        result += index % expansion.sizes[axis] * expansion.strides[axis]
        index //= expansion.sizes[axis]
    return result


@jit
def source_indices(target: Array, expansion: Expansion, start: int) -> None:
    """`source_index` for consecutive indices, dividing only where the innermost run ends."""
    position, source = start % expansion.sizes[0], source_index(expansion, start)
    for done in range(target.size):
        if position == expansion.sizes[0]:
            position, source = 0, source_index(expansion, start + done)
        target[done] = source
        position, source = position + 1, source + expansion.strides[0]


@jit
def expand(target: Array, source: Array, expansion: Expansion, start: int) -> None:
    """Fill `target` with the elements of the expanded `source` from flat index `start` on."""
    columns, rows = expansion.sizes[0], expansion.sizes[1]
    column, row = start % columns, start // columns % rows
    row_start = source_index(expansion, start - column)
    done = 0
    while done < target.size:
        if row == rows:
            row, row_start = 0, source_index(expansion, start + done)
        count = min(columns - column, target.size - done)
        if expansion.strides[0]:
            copy(target, done, source, row_start + column, count)
        else:
            fill(target, done, source[row_start], count)
        done += count
        column, row, row_start = 0, row + 1, row_start + expansion.strides[1]

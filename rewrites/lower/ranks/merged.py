"""A tensor of high rank, held as one of lower rank with the same elements in the same order."""

import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from opwright.graph.builder import Builder, Value
from opwright.graph.sizes import Size, product, reshaped, size_of

# Neighbouring axes that become one.
Group: TypeAlias = list[int]


class Merged(NamedTuple):
    value: Value
    sizes: list[Size]
    """Those of the tensor that it stands for."""

    def grouped(self, g: Builder, groups: Sequence[Sequence[int]]) -> Value:
        """With one axis for each group. An axis that is in no group must have size 1."""
        sizes = [product(g, (self.sizes[axis] for axis in group)) for group in groups]
        return reshaped(g, self.value, sizes)

    def around(self, g: Builder, axis: int) -> Value:
        """With three axes: all before this one, itself, and all after it."""
        axes = range(len(self.sizes))
        return self.grouped(g, [axes[: axes[axis]], [axis], axes[axes[axis] + 1 :]])

    def resized(self, g: Builder, axis: int, result: Value) -> "Merged":
        """`result` is what an op made of `around(axis)`, by changing the middle axis."""
        sizes = list(self.sizes)
        sizes[axis] = size_of(g, result, 1)
        return Merged(result, sizes)

    def with_rank(self, rank: int) -> "Merged":
        return Merged(self.value, [*[1] * (rank - len(self.sizes)), *self.sizes])


def unmerged(g: Builder, value: Value) -> Merged:
    return Merged(value, [size_of(g, value, axis) for axis in range(g.rank(value))])


def group_alike(roles: Sequence[Hashable | None]) -> list[Group]:
    """Runs of axes that have the same role. Those whose role is None are left out."""
    axes = [axis for axis, role in enumerate(roles) if role is not None]
    return [list(run) for _, run in itertools.groupby(axes, roles.__getitem__)]

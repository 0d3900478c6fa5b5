"""Shapes as they are known before a model runs, for ops' shape rules."""

import itertools
from typing import Any, NamedTuple, TypeAlias

from opwright.models.dtypes import Array

# A size, the name of a dynamic axis, or None for unknown.
Dim: TypeAlias = int | str | None
Dims: TypeAlias = tuple[Dim, ...]
# None when even the rank is unknown.
Shape: TypeAlias = Dims | None


class Spec(NamedTuple):
    """What a shape rule sees of an input."""

    shape: Dims
    value: Array | None = None
    """The contents, if they are a small constant."""


END = 2**63 - 1
"""As the end of a Slice, the end of the axis."""


def require(condition: Any, message: str, *numbers: Any) -> None:
    """Fail unless `condition` holds, with an integer in place of each `{}`. Kernels can call it."""
    if not condition:
        raise ValueError(message.format(*numbers))


def broadcast(*shapes: Dims) -> Dims:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reversed([_broadcast_axis(column) for column in columns]))


def _broadcast_axis(dims: Dims) -> Dim:
    distinct = [dim for dim in dict.fromkeys(dims) if dim != 1]
    sizes = [dim for dim in distinct if isinstance(dim, int)]
    require(len(sizes) < 2, "sizes {} and {} do not broadcast", *sizes)
    if sizes or not distinct:
        return sizes[0] if sizes else 1
    return distinct[0] if len(distinct) == 1 else None


def positive_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, "axis {} is out of range for rank {}", axis, rank)
    return axis + rank if axis < 0 else axis

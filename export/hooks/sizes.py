"""Inputs that resemble an export's example, at other sizes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.export.hooks.export import Export
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.errors import RunError

Case: TypeAlias = tuple[dict[str, Array], Sequence[Array]]
_Sizes: TypeAlias = dict[str, int]

# Steps of one and two change every remainder; doubling suits a model that needs a multiple.
_CHANGES: tuple[Callable[[int], int], ...] = (
    lambda size: size + 1,
    lambda size: size + 2,
    lambda size: size * 2,
    lambda size: size - 1,
    lambda size: 1,
)


class Resizer:
    def __init__(self, export: Export) -> None:
        self._export = export
        self._axes = {
            value.name or "": _axis_names(value)
            for value in export.model.graph.inputs
            if value.name in export.example
        }
        self._example_sizes = {
            axis: export.example[name].shape[position]
            for name, axes in self._axes.items()
            for position, axis in axes.items()
        }
        self.unvaried = list(self._example_sizes)
        """The dynamic axes that `cases` has given at one size only."""

    def cases(self) -> Iterator[Case]:
        """The example, then other inputs that the source accepts, each with its results."""
        example = dict(self._export.example)
        results = self._export.run(example)
        yield example, results
        tried: list[_Sizes] = []
        for sizes in self._candidates():
            if sizes in tried or min(sizes.values(), default=1) < 1:
                continue
            tried.append(sizes)
            feeds = self._feeds(sizes, np.random.default_rng(len(tried)))
            try:
                expected = self._export.run(feeds)
            except RunError:
                continue
            # Runtimes differ on what is undefined, such as the mean of an empty piece.
            if _has_nan(results) or not _has_nan(expected):
                self.unvaried = [
                    axis for axis in self.unvaried if sizes[axis] == self._example_sizes[axis]
                ]
                yield feeds, expected

    def _candidates(self) -> Iterator[_Sizes]:
        """All axes at once, which keeps equal ones equal. Then one at a time."""
        for change in _CHANGES:
            yield self._changed(list(self._example_sizes), change)
        for axis in self._example_sizes:
            yield self._changed([axis], _CHANGES[0])
            for change in _CHANGES[1:]:
                if axis in self.unvaried:
                    yield self._changed([axis], change)

    def _changed(self, axes: Sequence[str], change: Callable[[int], int]) -> _Sizes:
        sizes = dict(self._example_sizes)
        for axis in axes:
            size = change(sizes[axis])
            if axis not in self._export.limits or size in self._export.limits[axis]:
                sizes[axis] = size
        return {axis: _derived(axis, sizes) for axis in sizes}

    def _feeds(self, sizes: _Sizes, random: np.random.Generator) -> dict[str, Array]:
        feeds = {}
        for name, example in self._export.example.items():
            axes = self._axes.get(name, {})
            shape = [sizes[axes[i]] if i in axes else size for i, size in enumerate(example.shape)]
            feeds[name] = _resembling(example, shape, random)
        return feeds


def _axis_names(value: ir.Value) -> dict[int, str]:
    return {
        position: dim.value or f"{value.name}[{position}]"
        for position, dim in enumerate(value.shape or ())
        if isinstance(dim, ir.SymbolicDim)
    }


def _derived(axis: str, sizes: Mapping[str, int]) -> int:
    """An axis such as "2*length" follows from the ones that it names."""
    try:
        size = ir.SymbolicDim(axis).evaluate(sizes)
    except ValueError:  # a name that is no formula
        return sizes[axis]
    return size if isinstance(size, int) else sizes[axis]


def _resembling(example: Array, shape: Sequence[int], random: np.random.Generator) -> Array:
    """New floats in the example's range. Anything that may be an index or a flag is repeated."""
    if example.size == 0:
        return np.zeros(shape, example.dtype)
    if example.ndim == 0:
        return example
    distinct = np.unique(example)
    if example.dtype == dtypes.BOOL and distinct.size == 1:
        mask = random.random(shape) < 0.5
        mask[..., 0] = distinct[0]  # so that no row is masked whole
        return mask
    if dtypes.is_float(example.dtype):
        distinct = distinct.astype(np.float64)
        is_mask = distinct.size == 2 < example.size or not np.isfinite(distinct).all()
        if not is_mask and np.abs(distinct).max() < np.finfo(np.float32).max / 2:
            high = distinct[-1] + (distinct.size == 1)
            return random.uniform(distinct[0], high, shape).astype(example.dtype)
    positions = [np.arange(new) % old for new, old in zip(shape, example.shape, strict=True)]
    return np.ascontiguousarray(example[np.ix_(*positions)])


def _has_nan(arrays: Sequence[Array]) -> bool:
    return any(np.any(array != array) for array in arrays)

"""Choosing sizes for the dynamic axes of a model's inputs, so that the graph accepts them."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import infer_everything
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.errors import InputError
from opwright.models.graphs import element_type, required_inputs
from opwright.models.inputs import check_shape, is_fixed
from opwright.verification.inputs import roles
from opwright.verification.inputs.demands import Formula, axes_in, evaluate, read_demands

# The whole shape of an input, or the size of a named axis.
Pins: TypeAlias = Mapping[str, int | Sequence[int]]
Shapes: TypeAlias = dict[str, tuple[int, ...]]

_GUESSED_RANK = 2
_CANDIDATE_SIZES = np.arange(1, 1 << 19, dtype=np.float64)
# After strides, a few positions stand for many pixels or samples.
_LARGEST_FEATURE_MAP = 7


class Axes:
    """The dynamic axes of a model's inputs, what they are for, and what the graph asks of them."""

    def __init__(self, model: ir.Model, pins: Pins) -> None:
        copy = model.clone()
        self.graph = copy.graph
        """With inferred shapes, in which the axes have names of our own."""
        self.inputs = required_inputs(copy.graph)
        self._names: dict[object, str] = {}
        self._pinned: dict[str, int] = {}
        self._name_axes(pins)
        self._dims = {
            value.name or "": [
                dim if isinstance(dim, int) else str(dim) for dim in value.shape or ()
            ]
            for value in self.inputs
        }
        self.all = list(self._names.values())
        leading = {dims[0] for dims in self._dims.values() if len(dims) > 1}
        self.batch = [axis for axis in self.all if axis in leading]
        self.past, self.tokens = self._past_axis(), self._token_axis()
        facts = infer_everything(copy)
        look_ups = (each for value in self.inputs for each in roles.look_ups(value))
        self.demands = read_demands(
            facts, {each.node for each in look_ups if "Gather" in each.node.op_type}
        )
        self._equalities = [*self._declared_equalities(), *self.demands.equalities]

    @property
    def lengths(self) -> list[str]:
        """The axes that may be long: no batch, no cache, and none that has one valid size."""
        fixed = {
            axes[0]
            for pair in self._equalities
            if len(axes := axes_in("+".join(pair))) == 1 and not all(map(axes_in, pair))
        }
        return [axis for axis in self.all if axis not in {*self.batch, *fixed, self.past}]

    def most_in_one_input(self, axes: Collection[str]) -> int:
        return max((len({*dims} & {*axes}) for dims in self._dims.values()), default=0)

    def in_turn(self, row: Sequence[int]) -> dict[str, int]:
        """The sizes of `row`, given to one axis after another."""
        return self._through_strides(dict(zip(self.all, itertools.cycle(row))))

    def by_position(self, row: Sequence[int]) -> dict[str, int]:
        """Alike for every input, since exporters may give one size several names."""
        sizes: dict[str, int] = {}
        for dims in self._dims.values():
            axes = [dim for dim in dims if isinstance(dim, str)]
            sizes = dict(zip(axes, itertools.cycle(row))) | sizes
        return self._through_strides(sizes)

    def size_for_feature_map(self, axis: str, positions: int) -> int:
        """The size that the strides along this axis, if there are any, bring to `positions`."""
        if not (maps := self.demands.feature_maps.get(axis)):
            return positions
        smallest = min(sorted(maps), key=lambda size: evaluate(size, {axis: _CANDIDATE_SIZES[-1]}))
        fits = evaluate(smallest, {axis: _CANDIDATE_SIZES}) == positions
        return _roundest(fits, 1) or positions

    def settled(self, wanted: Mapping[str, int], held: Collection[str] = ()) -> dict[str, int]:
        """`wanted`, changed as little as the graph allows. Pinned and `held` axes do not change."""
        sizes = {**wanted, **self._pinned}
        met: list[tuple[Formula, Formula]] = []
        for pair in self._equalities:
            if not _are_equal(pair, sizes):
                free = [
                    axis for axis in axes_in("+".join(pair)) if axis not in {*held, *self._pinned}
                ]
                sizes |= self._solution(pair, met, sizes, free)
            if _are_equal(pair, sizes):
                met.append(pair)
        return sizes

    def shapes(self, sizes: Mapping[str, int]) -> Shapes:
        return {
            name: tuple(sizes[dim] if isinstance(dim, str) else dim for dim in dims)
            for name, dims in self._dims.items()
        }

    def cost(self, sizes: Mapping[str, int]) -> tuple[int, float]:
        """The elements of the inputs, and those of the computed values."""
        return sum(map(math.prod, self.shapes(sizes).values())), self.demands.work(sizes)

    def _name_axes(self, pins: Pins) -> None:
        inputs = {value.name: value for value in self.inputs}
        pinned = {name: (size,) if isinstance(size, int) else size for name, size in pins.items()}
        for value in self.inputs:
            shape = pinned.get(value.name or "")
            if shape is not None:
                check_shape(shape, value)
            rank = _GUESSED_RANK if shape is None else len(shape)
            dims: list[int | str] = []
            for position, dim in enumerate(
                ir.Shape([None] * rank) if value.shape is None else value.shape
            ):
                if isinstance(dim, int) and is_fixed(dim):
                    dims.append(dim)
                    continue
                name = None if isinstance(dim, int) or dim.value == "?" else dim.value
                axis = self._names.setdefault(name or (value, position), f"axis{len(self._names)}")
                dims.append(axis)
                if shape is not None:
                    self._pinned[axis] = shape[position]
            value.shape = ir.Shape(dims)
        for name, sizes in pinned.items():
            if name in self._names and name not in inputs and len(sizes) == 1:
                self._pinned[self._names[name]] = sizes[0]
            elif name not in inputs:
                raise InputError(f"{name!r} is neither an input nor one of their dynamic axes")

    def _past_axis(self) -> str | None:
        for value in filter(roles.is_cache, self.inputs):
            if isinstance(axis := self._dims[value.name or ""][-2], str):
                return axis
        return None

    def _token_axis(self) -> int | str | None:
        """That of the new tokens, in a model that also takes a cache."""
        data = [each for each in self.inputs if not (roles.is_cache(each) or roles.is_mask(each))]
        for value in sorted(data, key=lambda value: element_type(value) not in dtypes.INTEGERS):
            if len(dims := self._dims[value.name or ""]) > 1:
                return dims[1]
        return None

    def _declared_equalities(self) -> list[tuple[Formula, Formula]]:
        sums = {}
        # An axis such as "past_length + length" follows from the ones that it names.
        for name, axis in self._names.items():
            terms = [term.strip() for term in name.split("+")] if isinstance(name, str) else []
            known = [term if term.isdecimal() else self._names.get(term, "") for term in terms]
            if len(known) > 1 and all(known):
                sums[axis] = "+".join(
                    str(int(each)) if each.isdecimal() else each for each in known
                )
        # A decoder's mask spans its cache and its new tokens, whatever its axis is called.
        masks = [self._dims[each.name or ""] for each in self.inputs if roles.is_mask(each)]
        shared = [dim for dims in self._dims.values() if dims not in masks for dim in dims]
        for dims in masks if self.past and self.tokens else ():
            if len(dims) > 1 and isinstance(dims[-1], str) and dims[-1] not in shared:
                sums[dims[-1]] = f"{self.past}+{self.tokens}"
        return [(total, axis) for axis, total in sums.items()]

    def _through_strides(self, sizes: dict[str, int]) -> dict[str, int]:
        return sizes | {
            axis: max(
                sizes[axis], self.size_for_feature_map(axis, min(sizes[axis], _LARGEST_FEATURE_MAP))
            )
            for axis in self.demands.feature_maps
        }

    def _solution(
        self,
        pair: tuple[Formula, Formula],
        met: Sequence[tuple[Formula, Formula]],
        sizes: Mapping[str, int],
        free: Sequence[str],
    ) -> dict[str, int]:
        """Sizes that make `pair` equal and keep `met` so: a square image, or else one axis."""
        spatial = [axis for axis in free if axis in self.demands.feature_maps]
        # The batch is changed last, and a later input gives way to an earlier one.
        singles = sorted(free, key=lambda axis: (axis in self.batch, -self.all.index(axis)))
        for group in [spatial] * (len(spatial) > 1) + [[axis] for axis in singles]:
            trying = {**sizes, **dict.fromkeys(group, _CANDIDATE_SIZES)}
            fits = np.ones(_CANDIDATE_SIZES.shape, bool)
            for each in (pair, *met):
                fits &= _are_equal(each, trying)
            if size := _roundest(fits, sizes[group[0]]):
                return dict.fromkeys(group, size)
        return {}


def _are_equal(pair: tuple[Formula, Formula], sizes: Mapping[str, object]) -> Array:
    with np.errstate(all="ignore"):
        try:
            return np.asarray(np.abs(evaluate(pair[0], sizes) - evaluate(pair[1], sizes)) < 1e-3)
        except ZeroDivisionError:
            return np.asarray(False)


def _roundest(fits: Array, least: int) -> int | None:
    """In the first run of fitting sizes, from `least` on if any are, the one that halves best."""
    candidates = np.flatnonzero(fits) + 1
    if not candidates.size:
        return None
    if candidates[-1] >= least:
        candidates = candidates[candidates >= least]
    is_in_run = candidates == candidates[0] + np.arange(candidates.size)
    run = candidates[is_in_run & (candidates < 2 * candidates[0])]
    return int(run[(run & -run).argmax()])

"""Comparing the values inside two models.

A rule's result takes over the name of the value that it replaces, so values are paired by name.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.dtypes import Array, Data
from opwright.models.graphs import required_inputs, subgraphs
from opwright.models.runners import Runner
from opwright.verification.difference import (
    Tolerance,
    measure,
    value_difference,
    with_padding_from,
)
from opwright.verification.rounding import Sensitivity
from opwright.verification.running import Engine


class WrongStep(NamedTuple):
    name: str
    difference: str
    largest_error: float


class _CutModels(NamedTuple):
    """Both models, with each reader of a shared value reading an input in its place."""

    original: Runner
    other: Runner
    sensitivity: Sensitivity


@dataclass
class Steps:
    original: ir.Model
    original_engine: Engine
    other: ir.Model
    other_engine: Engine
    tolerance: Tolerance
    ignore_padding: bool
    _cut: _CutModels | None = None

    @functools.cached_property
    def names(self) -> list[str]:
        """Of the values that both models compute, in the other's order."""
        known = computed_values(self.original.graph)
        return [name for name in computed_values(self.other.graph) if name in known]

    @functools.cached_property
    def _observed_original(self) -> Runner:
        return self.original_engine.open(_observed(self.original, self.names))

    def in_original(self, feeds: Mapping[str, Data]) -> dict[str, Data]:
        return dict(zip(self.names, self._observed_original(feeds), strict=True))

    def in_other(self, feeds: Mapping[str, Data]) -> dict[str, Data]:
        values = self.other_engine.open(_observed(self.other, self.names))(feeds)
        return dict(zip(self.names, values, strict=True))

    def first_wrong(self, feeds: Mapping[str, Data]) -> WrongStep | None:
        """The first value that is wrong even given the original's values for those before it."""
        given = {name: data for name, data in self.in_original(feeds).items() if _is_inexact(data)}
        if self._cut is None:
            original, other = (
                _observed(model, self.names, given) for model in (self.original, self.other)
            )
            self._cut = _CutModels(
                self.original_engine.open(original),
                self.other_engine.open(other),
                Sensitivity(original, self.original_engine, self.tolerance),
            )
        all_feeds = {**feeds, **{_stand_in(name): data for name, data in given.items()}}
        expected, actual = self._cut.original(all_feeds), self._cut.other(all_feeds)
        if self.ignore_padding:
            actual = [
                with_padding_from(*pair, feeds) for pair in zip(expected, actual, strict=True)
            ]
        differences = [
            value_difference(*pair, self.tolerance) for pair in zip(actual, expected, strict=True)
        ]
        errors = {
            position: measure(actual[position], expected[position], self.tolerance)
            for position, difference in enumerate(differences)
            if difference
        }
        for position in self._cut.sensitivity.unexplained(errors, expected, all_feeds)[:1]:
            difference = differences[position] or ""
            return WrongStep(self.names[position], difference, errors[position].largest)
        return None


def computed_values(graph: ir.Graph) -> dict[str, ir.Value]:
    """The outputs and what depends on an input. The rest are weights, seen in their readers."""
    varying = set(required_inputs(graph))
    for node in graph:
        if subgraphs(node) or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    return {
        value.name: value
        for node in graph
        for value in node.outputs
        if value.name and (value in varying or value.is_graph_output())
    }


def _is_inexact(data: Data) -> bool:
    """Floats, and the narrow integers that floats are quantized to."""
    return isinstance(data, np.ndarray) and (
        dtypes.is_float(data.dtype) or ("int" in data.dtype.name and data.itemsize <= 2)
    )


def _stand_in(name: str) -> str:
    return f"{name}#given"


def _observed(
    model: ir.Model, names: Sequence[str], given: Mapping[str, Data] | None = None
) -> ir.Model:
    """A copy that puts out the named values, and whose nodes read the given ones from inputs."""
    copy = model.clone()
    values = computed_values(copy.graph)
    for name, data in (given or {}).items():
        array: Array = np.asarray(data)
        kind = ir.TensorType(ir.DataType.from_numpy(array.dtype))
        stand_in = ir.Value(name=_stand_in(name), type=kind, shape=ir.Shape([None] * array.ndim))
        for reader, position in values[name].uses():
            reader.replace_input_with(position, stand_in)
        copy.graph.inputs.append(stand_in)
    copy.graph.outputs.clear()
    copy.graph.outputs.extend(values[name] for name in names)
    return copy

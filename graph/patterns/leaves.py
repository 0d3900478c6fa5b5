"""The patterns for the values that enter a match."""

import math
from collections.abc import Callable, Iterator
from typing import TypeAlias

import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.facts import constant_of, shape_of
from opwright.graph.patterns.census import Census
from opwright.graph.patterns.looking import Transparent
from opwright.graph.patterns.pattern import Partial, Pattern, Search, Through
from opwright.models.errors import DefinitionError
from opwright.models.graphs import describe

# A pattern, the name of a capture, or the number that a constant must hold.
Operand: TypeAlias = Pattern | str | float
# Exporters round constants to float32, some of them twice.
ROUNDING = 3e-7


def _is_one_number(value: Value | None, reader: ir.Node | None) -> bool:
    """Whether it has one element, and adds no axes to the reader's result by broadcasting."""
    if value is None or (shape := shape_of(value)) is None or any(dim != 1 for dim in shape):
        return False
    others = [each for each in (reader.inputs if reader else ()) if each and each is not value]
    return not shape or any(len(shape) <= len(shape_of(other) or ()) for other in others)


class Capture(Pattern):
    """A value that passes `test(value, reader)`, and otherwise has this `problem`."""

    def __init__(
        self, name: str, test: Callable[[Value | None, ir.Node | None], object], problem: str = ""
    ) -> None:
        self.name, self._test, self._problem = name, test, problem

    def ways(
        self, search: Search, value: Value | None, reader: ir.Node | None, partial: Partial
    ) -> Iterator[Partial]:
        if not self._test(value, reader):
            search.miss(partial, lambda: f"the {self.name} of {_who(reader)} {self._problem}")
        elif found := partial.capturing(self.name, value):
            yield found
        else:
            search.miss(partial, lambda: f"{_who(reader)} does not read the same {self.name}")


def capture(name: str) -> Pattern:
    """Any value or attribute. A name that appears twice must be the same thing both times."""
    return Capture(name, lambda value, _: value is not None, "is missing")


def optional(name: str) -> Pattern:
    """Any value, or None for an input that the node leaves out."""
    return Capture(name, lambda value, _: True)


def scalar(name: str) -> Pattern:
    """A value of one element, which may be computed at run time."""
    return Capture(name, _is_one_number, "is not a single number")


class _Constant(Capture):
    def __init__(self, name: str, least: int) -> None:
        def test(value: Value | None, reader: ir.Node | None) -> object:
            return value and value.const_value is not None and value.const_value.size >= least

        size = f" of {least} elements or more" if least else ""
        super().__init__(name, test, f"is not a constant{size}")
        self._least = least

    def may_match(self, census: Census) -> bool:
        return not self._least or census.largest_constant >= self._least


def constant(name: str, least: int = 0) -> Pattern:
    """A value whose contents are known, such as a weight, with at least this many elements."""
    return _Constant(name, least)


class _Number(Pattern):
    def __init__(self, number: float) -> None:
        self._number = number

    def ways(
        self, search: Search, value: Value | None, reader: ir.Node | None, partial: Partial
    ) -> Iterator[Partial]:
        known = constant_of(value, 1)
        if known is None or known.dtype.kind in "OSU" or not _is_one_number(value, reader):
            search.miss(partial, lambda: f"{_who(reader)} does not take the number {self._number}")
        elif math.isclose(number := float(known.item()), self._number, rel_tol=ROUNDING):
            yield partial
        else:
            yield partial.objecting(f"{_who(reader)} takes {number:g}, not {self._number:g}")


def as_pattern(operand: Operand) -> Pattern:
    if isinstance(operand, str):
        return capture(operand)
    if isinstance(operand, int | float):
        return _Number(operand)
    if not isinstance(operand, Pattern):
        raise DefinitionError(f"an operand must be a pattern, a name or a number, not {operand!r}")
    return operand


def through(operand: Operand, *kinds: Transparent) -> Pattern:
    """`operand`, followed by up to 16 nodes of these kinds."""
    return Through(as_pattern(operand), *kinds)


def _who(reader: ir.Node | None) -> str:
    return describe(reader) if reader else "the pattern"

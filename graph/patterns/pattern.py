"""What every pattern can do, and the search for a match.

The search backtracks over alternatives and commuted operands. It never goes further than the
pattern reaches, so its cost does not depend on the size of the graph.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.patterns.census import Census
from opwright.graph.patterns.looking import Transparent, is_no_op, look_through, steps_back
from opwright.graph.patterns.privacy import why_shared

# Two ops in a row match all over a model, so a miss after only two is not worth reporting.
_SHORTEST_NEAR_MISS = 3
# Without a limit, a long chain of Identity nodes would take quadratic time.
_MOST_SKIPPED = 16


@dataclass(frozen=True)
class Match:
    """`match["x"]` is the value or the attribute that was captured as "x"."""

    value: Value
    """What the pattern as a whole matched."""
    captures: Mapping[str, Any]
    nodes: Sequence[ir.Node] = ()
    """Those that become needless once `value` is replaced."""
    other_outputs: Sequence[Value | None] = ()
    """Replacements for the later outputs of the last node, where the pattern can supply them."""

    def __getitem__(self, name: str) -> Any:
        return self.captures[name]

    def __contains__(self, name: str) -> bool:
        return self.captures.get(name) is not None

    def get(self, name: str) -> Any:
        """None for a name that only another alternative captures."""
        return self.captures.get(name)

    def node(self, name: str | None = None) -> ir.Node:
        """The node that makes a captured value or, by default, the last node of the match."""
        producer = (self.value if name is None else self[name]).producer()
        assert isinstance(producer, ir.Node), f"no node makes {name}"
        return producer


class Partial(NamedTuple):
    """A match in progress."""

    captures: Mapping[str, Any] = {}
    private: tuple[ir.Node, ...] = ()
    """The nodes whose outputs nothing outside the match may read."""
    progress: int = 0
    """How many of the pattern's ops have been found."""
    objections: tuple[str, ...] = ()
    """The conditions that failed. The search goes on, to see if the ops at least are right."""
    other_outputs: Sequence[Value | None] = ()

    def objecting(self, reason: str) -> Partial:
        return self._replace(objections=(*self.objections, reason))

    def capturing(self, name: str, found: Any) -> Partial | None:
        """None if the name already stands for something else."""
        if name not in self.captures:
            return self._replace(captures={**self.captures, name: found})
        pair = (self.captures[name], found)
        first, second = (look_through(x, is_no_op) if isinstance(x, Value) else x for x in pair)
        return self if first == second else None


class Search:
    """Remembers the attempt that came closest to a match."""

    def __init__(self, g: Builder, size: int) -> None:
        self.g = g
        self.reason: str | None = None
        self._closeness = (False, max(_SHORTEST_NEAR_MISS - 1, size // 2))

    def miss(self, partial: Partial, reason: Callable[[], str]) -> None:
        """The graph has other nodes here. That is a near miss if most of the pattern was found."""
        if (False, partial.progress) > self._closeness:
            self._closeness, self.reason = (False, partial.progress), reason()

    def reject(self, objections: Sequence[str]) -> None:
        """The graph has the right nodes, but a condition failed."""
        if (True, -len(objections)) > self._closeness:
            self._closeness, self.reason = (True, -len(objections)), objections[0]


Test: TypeAlias = Callable[[Builder, Match], object]


class Pattern:
    roots: tuple[str, ...] = ()
    """The ops in which a match can end. Empty if it can end in anything."""
    size = 0
    """The fewest ops that a match has."""

    def __or__(self, other: Pattern) -> Pattern:
        """Either pattern. The first is preferred."""
        return _Either(self, other)

    def named(self, name: str) -> Pattern:
        """Also capture the value that this pattern matches."""
        return _Named(self, name)

    def where(self, test: Test, reason: str | None = None) -> Pattern:
        """Match only if `test(g, match)` holds. With a reason, a failure is reported."""
        return _Tested(self, test, reason)

    def shared(self) -> Pattern:
        """Let other nodes read the values that this pattern matches."""
        return _Shared(self)

    def may_match(self, census: Census) -> bool:
        """False if the model lacks something that every match has."""
        return True

    def match(self, g: Builder, value: Value | None) -> Match | None:
        return self._first_match(Search(g, self.size), value)

    def match_or_decline(self, g: Builder, value: Value) -> Match | None:
        """As `match`, but a near miss raises Decline with its reason."""
        search = Search(g, self.size)
        if (match := self._first_match(search, value)) is None and search.reason:
            raise Decline(search.reason)
        return match

    def ways(
        self, search: Search, value: Value | None, reader: ir.Node | None, partial: Partial
    ) -> Iterator[Partial]:
        """Each way to extend `partial` by matching `value`, which is an input of `reader`."""
        raise NotImplementedError

    def _first_match(self, search: Search, value: Value | None) -> Match | None:
        if value is None:
            return None
        for found in self.ways(search, value, None, Partial()):
            if objections := (*found.objections, *_outside_reads(found, value)):
                search.reject(objections)
            else:
                return Match(value, found.captures, found.private, found.other_outputs)
        return None


def _outside_reads(found: Partial, result: Value) -> Iterator[str]:
    for node in found.private:
        if node is result.producer():
            continue
        for value in node.outputs:
            names = (f"the {name}" for name, each in found.captures.items() if each is value)
            if reason := why_shared(value, next(names, repr(value.name)), found.private):
                yield reason


class _Either(Pattern):
    def __init__(self, *choices: Pattern) -> None:
        self._choices = choices
        self.size = min(choice.size for choice in choices)
        if all(choice.roots for choice in choices):
            self.roots = tuple(dict.fromkeys(op for choice in choices for op in choice.roots))

    def may_match(self, census: Census) -> bool:
        return any(choice.may_match(census) for choice in self._choices)

    def ways(
        self, search: Search, value: Value | None, reader: ir.Node | None, partial: Partial
    ) -> Iterator[Partial]:
        for choice in self._choices:
            yield from choice.ways(search, value, reader, partial)


class _Refined(Pattern):
    """Another pattern, each of whose matches is amended or dropped."""

    def __init__(self, inner: Pattern) -> None:
        self._inner, self.roots, self.size = inner, inner.roots, inner.size

    def may_match(self, census: Census) -> bool:
        return self._inner.may_match(census)

    def ways(
        self, search: Search, value: Value | None, reader: ir.Node | None, partial: Partial
    ) -> Iterator[Partial]:
        for found in self._inner.ways(search, value, reader, partial):
            if refined := self._refine(search.g, value, partial, found):
                yield refined

    def _refine(
        self, g: Builder, value: Value | None, before: Partial, found: Partial
    ) -> Partial | None:
        raise NotImplementedError


class _Named(_Refined):
    def __init__(self, inner: Pattern, name: str) -> None:
        super().__init__(inner)
        self._name = name

    def _refine(
        self, g: Builder, value: Value | None, before: Partial, found: Partial
    ) -> Partial | None:
        return found.capturing(self._name, value)


class _Tested(_Refined):
    def __init__(self, inner: Pattern, test: Test, reason: str | None) -> None:
        super().__init__(inner)
        self._test, self._reason = test, reason

    def _refine(
        self, g: Builder, value: Value | None, before: Partial, found: Partial
    ) -> Partial | None:
        if value is None or self._test(g, Match(value, found.captures)):
            return found
        return found.objecting(self._reason) if self._reason else None


class _Shared(_Refined):
    def _refine(self, g: Builder, value: Value | None, before: Partial, found: Partial) -> Partial:
        return found._replace(private=before.private)


class Through(Pattern):
    """`inner`, followed by some no-ops and nodes of these kinds."""

    def __init__(self, inner: Pattern, *kinds: Transparent) -> None:
        self._inner, self._kinds, self.size = inner, (is_no_op, *kinds), inner.size

    def may_match(self, census: Census) -> bool:
        return self._inner.may_match(census)

    def ways(
        self, search: Search, value: Value | None, reader: ir.Node | None, partial: Partial
    ) -> Iterator[Partial]:
        places = [(value, partial)]
        steps = steps_back(value, *self._kinds) if value else ()
        for node, source in itertools.islice(steps, _MOST_SKIPPED):
            # Before a bare capture, nothing is computed twice if the node has to stay.
            if self.size:
                partial = partial._replace(private=(*partial.private, node))
            places.append((source, partial))
        for place, so_far in reversed(places):
            yield from self._inner.ways(search, place, reader, so_far)

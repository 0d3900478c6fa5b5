"""Deciding whether a rewritten model still gives the original's results."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.models import inputs
from opwright.models.compare import first_difference
from opwright.models.dtypes import Data
from opwright.models.errors import InputError, RunError
from opwright.models.graphs import required_inputs
from opwright.models.runners import Runner

Feeds: TypeAlias = Mapping[str, Data]
# Ways to run one model, by name. Each is opened only if it is needed.
Openers: TypeAlias = Mapping[str, Callable[[], Runner]]

_ENOUGH_INPUT_SETS = 3


@dataclass(frozen=True)
class Verification:
    status: Literal["verified", "mismatch", "unverified"]
    detail: str
    input_shapes: list[dict[str, list[int]]] = field(default_factory=list)
    """The inputs on which the two models agreed."""

    def __bool__(self) -> bool:
        return self.status == "verified"


class _Runners:
    """The ways to run one model, most trusted first."""

    def __init__(self, openers: Openers) -> None:
        self._openers = openers
        self._opened: dict[str, Runner | None] = {}
        self.failure = ""

    def __iter__(self) -> Iterator[tuple[str, Runner]]:
        for name, opener in self._openers.items():
            if name not in self._opened:
                try:
                    self._opened[name] = opener()
                except RunError as error:
                    self._opened[name], self.failure = None, str(error)
            if runner := self._opened[name]:
                yield name, runner

    def results(self, feeds: Feeds) -> Iterator[tuple[str, list[Data]]]:
        """What each gives. Inputs that the most trusted one refuses are no test at all."""
        for position, (name, runner) in enumerate(self):
            try:
                yield name, runner(feeds)
            except RunError as error:
                if position == 0:
                    self.failure = str(error)
                    return


def compare_models(
    original: ir.Graph,
    oracles: Openers,
    candidates: Openers,
    given: Sequence[Feeds] = (),
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    tolerance: float | None = None,
) -> Verification:
    """Compare each candidate with the original, on the given inputs or else on generated ones.

    A difference from the first oracle is put to the others, because onnxruntime has faults of its
    own that a rewrite may mend.
    """
    original_runners = _Runners(oracles)
    names = [value.name or "" for value in original.outputs]
    generated = [] if given else list(inputs.trials(original, shapes or {}))
    try:
        cases = list(_cases(original_runners, given, generated))
    except InputError as error:
        return Verification("unverified", str(error))
    if not cases:
        source = "the given" if given else "any generated"
        return Verification(
            "unverified", f"the original does not run on {source} input: {original_runners.failure}"
        )
    used = {oracle: None for _, oracle, _ in cases}
    for label, opener in candidates.items():
        try:
            candidate = opener()
        except RunError as error:
            return Verification("mismatch", f"the result does not load on {label}: {error}")
        for feeds, _, expected in cases:
            try:
                actual = candidate(feeds)
            except RunError as error:
                return _mismatch(label, feeds, f"the result fails: {error}")
            if difference := first_difference(actual, expected, names, tolerance):
                agreeing = (
                    oracle
                    for oracle, opinion in original_runners.results(feeds)
                    if not first_difference(actual, opinion, names, tolerance)
                )
                if (oracle := next(agreeing, None)) is None:
                    return _mismatch(label, feeds, difference)
                used[oracle] = None
    detail = f"{len(cases)} input set{'s' * (len(cases) > 1)}, against {' and '.join(used)}"
    return Verification("verified", detail, [_shapes_of(feeds) for feeds, _, _ in cases])


def _cases(
    original: _Runners, given: Sequence[Feeds], generated: Sequence[inputs.Trial]
) -> Iterator[tuple[Feeds, str, list[Data]]]:
    """Inputs that the original accepts, each with the oracle that ran it and what that gave."""

    def first_accepted(attempts: Iterable[Feeds]) -> tuple[Feeds, str, list[Data]] | None:
        cases = ((feeds, *result) for feeds in attempts for result in original.results(feeds))
        return next(cases, None)

    yield from filter(None, (first_accepted([feeds]) for feeds in given))
    count = 0
    for trial in generated:
        is_static = trial.shapes == generated[0].shapes == generated[1].shapes
        if count >= _ENOUGH_INPUT_SETS and (trial.is_spare or is_static):
            return
        if case := first_accepted(trial.feeds()):
            count += 1
            yield case


def interface_difference(original: ir.Graph, result: ir.Graph) -> str | None:
    """How the names of inputs or outputs differ, if they do."""
    for kind, before, after in (
        ("inputs", required_inputs(original), required_inputs(result)),
        ("outputs", original.outputs, result.outputs),
    ):
        expected, actual = [value.name for value in before], [value.name for value in after]
        if actual != expected:
            return f"the {kind} are {actual}, expected {expected}"
    return None


def _mismatch(label: str, feeds: Feeds, difference: str) -> Verification:
    shapes = ", ".join(f"{name}={shape}" for name, shape in _shapes_of(feeds).items())
    return Verification("mismatch", f"{difference} (on {label}, with {shapes or 'no inputs'})")


def _shapes_of(feeds: Feeds) -> dict[str, list[int]]:
    return {
        name: [len(data)] if isinstance(data, list) else list(np.shape(data))
        for name, data in feeds.items()
    }

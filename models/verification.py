"""Deciding whether a rewritten model still gives the original's results."""

import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.models import inputs, tensor_files
from opwright.models.compare import first_difference, with_padding_from
from opwright.models.dtypes import Data
from opwright.models.errors import InputError, RunError
from opwright.models.graphs import required_inputs
from opwright.models.runners import Runner

Feeds: TypeAlias = Mapping[str, Data]
# Ways to run one model, by name. Each is opened only if it is needed.
Openers: TypeAlias = Mapping[str, Callable[[], Runner]]

_ENOUGH_INPUT_SETS = 3
# Wide enough for the flipped roundings of an int8 model, which is all that it has to let through.
_NEAR = 0.5


@dataclass(frozen=True)
class Divergence:
    """The first value on the way to a wrong output that is not what the original computes."""

    value: str
    node: str
    rule: str | None
    """The rule that wrote the node, if one did."""
    difference: str
    largest_error: float | None
    """Absolute, where the two are numbers of one shape. Errors that are not finite are left out."""

    def __str__(self) -> str:
        origin = f", which the rule {self.rule} wrote" if self.rule else ""
        size = f"; the largest error is {self.largest_error:.3g}" if self.largest_error else ""
        return f"{self.value!r}, from {self.node}{origin}: {self.difference}{size}"


# Takes the failing inputs, and the names of the ways in which the original and the result ran.
Locate: TypeAlias = Callable[[Feeds, str, str], Divergence | None]


@dataclass(frozen=True)
class Verification:
    status: Literal["verified", "mismatch", "unverified"]
    detail: str
    input_shapes: list[dict[str, list[int]]] = field(default_factory=list)
    """The inputs on which the two models agreed."""
    divergence: Divergence | None = None
    failing_inputs: str | None = None
    """Where the inputs of a mismatch were saved, in a form that `--inputs` takes."""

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
    ignore_padding: bool = False,
    locate: Locate = lambda *_: None,
    agree_at_every_step: Callable[[Feeds, str, str], bool] = lambda *_: False,
) -> Verification:
    """Compare each candidate with the original, on the given inputs or else on generated ones.

    A difference from the first oracle is put to the others, because onnxruntime has faults of its
    own that a rewrite may mend. Without a given tolerance, a difference that may be magnified
    rounding passes if the models agree at every step.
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
    remark = ""
    for label, opener in candidates.items():
        try:
            candidate = opener()
        except RunError as error:
            return Verification("mismatch", f"the result does not load on {label}: {error}")
        for feeds, first_oracle, expected in cases:
            try:
                actual = candidate(feeds)
            except RunError as error:
                return _mismatch(label, feeds, f"the result fails: {error}")
            if ignore_padding:
                pairs = zip(expected, actual, strict=True)
                actual = [with_padding_from(*pair, feeds) for pair in pairs]
            if not (difference := first_difference(actual, expected, names, tolerance)):
                continue
            opinions, same_opinions = itertools.tee(original_runners.results(feeds))
            if (
                tolerance is None
                and _may_be_rounding(actual, expected, opinions)
                and agree_at_every_step(feeds, first_oracle, label)
            ):
                remark = "; value by value, because the model magnifies rounding"
                continue
            agreeing = (
                oracle
                for oracle, opinion in same_opinions
                if not first_difference(actual, opinion, names, tolerance)
            )
            if (oracle := next(agreeing, None)) is None:
                return _mismatch(label, feeds, difference, locate(feeds, first_oracle, label))
            used[oracle] = None
    detail = f"{len(cases)} input set{'s' * (len(cases) > 1)}, against {' and '.join(used)}"
    return Verification("verified", detail + remark, [_shapes_of(feeds) for feeds, _, _ in cases])


def _may_be_rounding(
    actual: Sequence[Data], expected: Sequence[Data], opinions: Iterable[tuple[str, list[Data]]]
) -> bool:
    """The outputs are near, or else the original is not even near itself when run another way."""
    return not first_difference(actual, expected, (), _NEAR) or any(
        first_difference(opinion, expected, (), _NEAR) for _, opinion in opinions
    )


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


def _mismatch(
    label: str, feeds: Feeds, difference: str, divergence: Divergence | None = None
) -> Verification:
    shapes = ", ".join(f"{name}={shape}" for name, shape in _shapes_of(feeds).items())
    lines = [f"{difference} (on {label}, with {shapes or 'no inputs'})"]
    if divergence:
        lines.append(f"The first value that differs is {divergence}")
    if saved := _save(feeds):
        lines.append(f"The inputs are saved in {saved}")
    return Verification("mismatch", "\n  ".join(lines), [], divergence, saved)


def _save(feeds: Feeds) -> str | None:
    """In the system's temporary folder. A full disk must not hide the mismatch."""
    if not feeds:
        return None
    try:
        folder = Path(tempfile.mkdtemp(prefix="opwright-mismatch-"))
        if not any(isinstance(data, list) for data in feeds.values()):
            return str(*tensor_files.write_outputs(feeds, folder / "inputs.npz"))
        for position, (name, data) in enumerate(feeds.items()):  # .npz has no sequences
            tensor_files.write_outputs({name: data}, folder / f"input_{position}.pb")
    except (OSError, InputError):
        return None
    return str(folder)


def _shapes_of(feeds: Feeds) -> dict[str, list[int]]:
    return {
        name: [len(data)] if isinstance(data, list) else list(np.shape(data))
        for name, data in feeds.items()
    }

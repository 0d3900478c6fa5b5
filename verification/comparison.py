"""Running two models on the same inputs, and judging what they give."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.dtypes import Data
from opwright.models.errors import InputError, RunError
from opwright.models.graphs import all_nodes, required_inputs
from opwright.models.inputs import conform
from opwright.models.runners import Runner
from opwright.ops import catalog
from opwright.session import why_no_kernels
from opwright.verification import live_rows, locating, running
from opwright.verification.difference import (
    Errors,
    Tolerance,
    first_difference,
    measure,
    tensors_in,
    value_difference,
    with_padding_from,
)
from opwright.verification.inputs.sizes import Pins
from opwright.verification.inputs.trials import Purpose, advice, trials
from opwright.verification.inputs.values import Floats
from opwright.verification.outcome import (
    Divergence,
    Verification,
    describe_inputs,
    finite,
    save_inputs,
    shapes_of,
)
from opwright.verification.rounding import Sensitivity
from opwright.verification.running import STOCK, Engine
from opwright.verification.steps import Steps, computed_values

Feeds: TypeAlias = Mapping[str, Data]

_ENOUGH_INPUT_SETS = 3


class Sample(NamedTuple):
    feeds: Feeds
    results: list[Data]
    is_large: bool = False
    """Whether its floats were generated far larger than usual."""


class _MismatchFound(Exception):
    def __init__(self, outcome: Verification) -> None:
        self.outcome = outcome


class _Difference(NamedTuple):
    text: str
    divergence: Divergence | None = None


class _Truth:
    """The original on one engine, and what it takes to look into a difference from it."""

    def __init__(self, model: ir.Model, engine: Engine, packed: ir.Model | None) -> None:
        """If `packed` is given, this leaves the same rows out of its ranges as that does."""
        self.engine = engine
        if packed is not None:
            model = live_rows.without_padded_rows(model, packed)
            engine = live_rows.knowing_the_rows(engine, packed)
        self.run = engine.open(model)
        self.steps_to = functools.partial(Steps, model, engine)
        self.sensitivity = functools.cache(functools.partial(Sensitivity, model, engine))
        self.steps: dict[Engine, Steps] = {}


@dataclass
class Comparison:
    original: ir.Model
    other: ir.Model
    tolerance: Tolerance
    ignore_padding: bool = False
    samples: list[Sample] | None = None
    """If given, it is filled with inputs on which the two agree, and the other model's results."""

    _candidates: dict[Engine, Runner] = field(default_factory=dict)
    _agreed_on: list[dict[str, list[int]]] = field(default_factory=list)
    _errors: Errors = field(default_factory=Errors)
    _remarks: dict[str, None] = field(default_factory=dict)
    _changed: bool = False
    # How far last-bit changes moved the original, if an error had to be held against that.
    _movement: float | None = None
    _first_refusal: str = ""
    # Outputs that have held a finite value, and those that have held more than one.
    _seen: set[str] = field(default_factory=set)
    _varied: set[str] = field(default_factory=set)

    def on_inputs(
        self, given: Sequence[Feeds], pins: Pins, must_load: bool | None = None
    ) -> Verification:
        """Compare on the given inputs, or else on generated ones.

        `must_load` says whether the other model has to load on onnxruntime. By default it has to
        if the original does.
        """
        if difference := _interface_difference(self.original, self.other):
            return Verification("mismatch", difference)
        given = [conform(feeds, self.original.graph) for feeds in given]
        try:
            truth = _Truth(self.original, STOCK, self._packed)
        except RunError:
            truth = self._stand_in
        try:
            self._open_other(truth.engine is STOCK if must_load is None else must_load)
            self._try_inputs(truth, given, pins)
            if truth.engine is STOCK and (not self._agreed_on or (not self._seen and self._mended)):
                self._try_inputs(truth := self._stand_in, given, pins, may_refuse=True)
        except _MismatchFound as found:
            return found.outcome
        if self._seen:
            return self._verified(truth)
        if self._agreed_on:
            cause = "every output of the original was empty or NaN on every input that was tried"
        else:
            source = "the given" if given else "any generated"
            cause = f"the original does not run on {source} input: {self._first_refusal}"
        return Verification("unverified", f"{cause.rstrip('.')}.\n  {advice(self.original.graph)}")

    def on_results(
        self, source: str, cases: Iterable[tuple[Feeds, list[Data]]], must_load: bool
    ) -> Verification:
        """Compare with results that were recorded elsewhere, where no difference can be traced."""
        try:
            self._open_other(must_load)
            for feeds, expected in cases:
                for engine, actual in self._results_of_other(feeds):
                    errors = self._measured(actual, expected)
                    if text := first_difference(actual, expected, self._names, self.tolerance):
                        raise self._mismatch(engine, feeds, _Difference(text), errors)
                    self._errors = self._errors.joined(errors)
                self._agreed_on.append(shapes_of(feeds))
        except _MismatchFound as found:
            return found.outcome
        return self._outcome(source)

    @property
    def engine(self) -> Engine:
        """The one that gave the samples."""
        return [*self._candidates][-1]

    @functools.cached_property
    def _names(self) -> list[str]:
        return [value.name or "" for value in self.original.graph.outputs]

    @functools.cached_property
    def _mended(self) -> dict[str, str]:
        return running.mended_faults(self.original, self.other)

    @functools.cached_property
    def _stand_in(self) -> _Truth:
        engine = running.node_by_node(self._mended, is_lenient=True)
        return _Truth(self.original, engine, self._packed)

    @functools.cached_property
    def _packed(self) -> ir.Model | None:
        is_narrower = self.ignore_padding and live_rows.has_narrower_ranges(
            self.original, self.other
        )
        return self.other if is_narrower else None

    def _open_other(self, must_load: bool) -> None:
        if (reason := why_no_kernels()) and running.has_custom_ops(self.other):
            self._remarks[f"the kernels were not run ({reason})"] = None
            must_load = must_load and running.has_bodies(self.other)
        for engine in running.users_engines(self.other):
            try:
                self._candidates[engine] = engine.open(self.other)
            except RunError as error:
                refusal = f"the result does not load on {engine.name}"
                if must_load or self._candidates:
                    raise _MismatchFound(Verification("mismatch", f"{refusal}: {error}")) from None
                reference = running.node_by_node()
                self._candidates[reference] = reference.open(self.other)
                self._remarks[f"{refusal}, so it ran on {reference.name}"] = None
                return

    def _try_inputs(
        self, truth: _Truth, given: Sequence[Feeds], pins: Pins, may_refuse: bool = False
    ) -> None:
        for feeds in given:
            self._compare_first_accepted(truth, [feeds], may_refuse)
        if given and (self._seen or not self._agreed_on):
            return
        for trial in trials(self.original, pins, self.other.graph):
            if trial.purpose is Purpose.SPARE_SIZES and len(self._agreed_on) >= _ENOUGH_INPUT_SETS:
                continue
            if trial.purpose is Purpose.SPARE_VALUES and self._varied.issuperset(self._names):
                continue
            if self.tolerance.narrowed and trial.floats is Floats.LARGE:
                # Whoever allows 32 bits says that the values fit them.
                trial = dataclasses.replace(trial, floats=Floats.NORMAL)
            try:
                is_large = trial.floats in (Floats.LARGE, Floats.LARGE_AND_POSITIVE)
                self._compare_first_accepted(truth, trial.feeds(), may_refuse, is_large)
            except InputError as error:  # an input that cannot be generated
                self._first_refusal = self._first_refusal or str(error)

    def _compare_first_accepted(
        self, truth: _Truth, attempts: Iterable[Feeds], may_refuse: bool, is_large: bool = False
    ) -> None:
        """Inputs that the original refuses are no test at all.

        The reference takes inputs that no runtime does. `may_refuse` says that onnxruntime has
        refused these, so it is no fault of the other model's if it does too.
        """
        for feeds in attempts:
            try:
                expected = truth.run(feeds)
                for run in self._candidates.values() if may_refuse else ():
                    run(feeds)
            except RunError as error:
                refusal = f"with {describe_inputs(feeds)}, {error}"
                self._first_refusal = self._first_refusal or refusal
                continue
            for engine, actual in self._results_of_other(feeds):
                self._judge(truth, engine, feeds, actual, expected)
            self._agreed_on.append(shapes_of(feeds))
            if self.samples is not None:
                self.samples.append(Sample(feeds, actual, is_large))
            for name, data in zip(self._names, expected, strict=True):
                count = _distinct_values(data)
                self._seen.update([name] * (count > 0))
                self._varied.update([name] * (count > 1))
            return

    def _results_of_other(self, feeds: Feeds) -> Iterator[tuple[Engine, list[Data]]]:
        for engine, run in self._candidates.items():
            try:
                results = run(feeds)
            except RunError as error:
                failure = _Difference(f"the result fails: {error}")
                raise self._mismatch(engine, feeds, failure) from None
            yield engine, results

    def _judge(
        self, truth: _Truth, engine: Engine, feeds: Feeds, actual: list[Data], expected: list[Data]
    ) -> None:
        if self.ignore_padding:
            actual = [
                with_padding_from(*pair, feeds) for pair in zip(expected, actual, strict=True)
            ]
        errors = self._measured(actual, expected)
        difference = self._difference(truth, engine, feeds, actual, expected)
        if difference and not self._is_mended_result(truth, engine, feeds, actual):
            divergence = difference.divergence or locating.locate(self._steps(truth, engine), feeds)
            raise self._mismatch(engine, feeds, _Difference(difference.text, divergence), errors)
        self._errors = self._errors.joined(errors)

    def _is_mended_result(
        self, truth: _Truth, engine: Engine, feeds: Feeds, actual: list[Data]
    ) -> bool:
        """Whether it is what the original would give without onnxruntime's named faults."""
        if truth.engine is not STOCK or not self._mended:
            return False
        try:
            expected = self._stand_in.run(feeds)
        except RunError:
            return False
        is_mended = not self._difference(self._stand_in, engine, feeds, actual, expected)
        self._changed |= is_mended
        return is_mended

    def _difference(
        self, truth: _Truth, engine: Engine, feeds: Feeds, actual: list[Data], expected: list[Data]
    ) -> _Difference | None:
        """What is beyond the tolerance, unless it is the original's own magnified rounding."""
        tolerance = self._tolerance_on(engine)
        texts = {
            position: f"output {self._names[position]!r}: {text}"
            for position, pair in enumerate(zip(actual, expected, strict=True))
            if (text := value_difference(*pair, tolerance))
        }
        if not texts:
            return None
        first = next(iter(texts.values()))
        if tolerance.given is not None:
            return _Difference(first)
        errors = {each: measure(actual[each], expected[each], tolerance) for each in texts}
        sensitivity = truth.sensitivity(tolerance)
        if unexplained := sensitivity.unexplained(errors, expected, feeds):
            return _Difference(texts[unexplained[0]])
        steps = self._steps(truth, engine)
        try:
            wrong = steps.first_wrong(feeds)
        except RunError:
            return _Difference(first)
        if wrong:
            value = computed_values(self.other.graph)[wrong.name]
            return _Difference(first, locating.divergence_at(value, steps, *wrong[1:]))
        self._movement = max(self._movement or 0, sensitivity.relative_movement)
        return None

    def _steps(self, truth: _Truth, engine: Engine) -> Steps:
        tolerance = dataclasses.replace(self._tolerance_on(engine), one_step=True)
        steps = truth.steps_to(self.other, engine, tolerance, self.ignore_padding)
        return truth.steps.setdefault(engine, steps)

    def _tolerance_on(self, engine: Engine) -> Tolerance:
        """Only the kernels round to 16 bits. The stored decompositions get the usual tolerance."""
        is_rounded = engine is running.KERNELS and self._has_16_bit_kernels
        return dataclasses.replace(self.tolerance, rounded_to_16_bits=is_rounded)

    @functools.cached_property
    def _has_16_bit_kernels(self) -> bool:
        ops = (catalog.find(node.domain, node.op_type) for node in all_nodes(self.other))
        return any(op and op.rounds_to_16_bits for op in ops)

    def _measured(self, actual: Sequence[Data], expected: Sequence[Data]) -> Errors:
        each = (measure(*pair, self.tolerance) for pair in zip(actual, expected, strict=False))
        return functools.reduce(Errors.joined, each, Errors())

    def _mismatch(
        self, engine: Engine, feeds: Feeds, difference: _Difference, errors: Errors | None = None
    ) -> _MismatchFound:
        lines = [f"{difference.text} (on {engine.name}, with {describe_inputs(feeds)})"]
        largest, relative = map(finite, errors[:2]) if errors else (None, None)
        if errors and largest is not None:
            lines.append(f"The outputs have {describe_errors(errors)}")
        if difference.divergence:
            lines.append(f"The first value that differs is {difference.divergence}")
        if saved := save_inputs(feeds):
            lines.append(f"The inputs are saved in {saved}")
        detail = "\n  ".join(lines)
        return _MismatchFound(
            Verification(
                "mismatch", detail, [], largest, relative, [], difference.divergence, saved
            )
        )

    def _verified(self, truth: _Truth) -> Verification:
        if self._has_16_bit_kernels:
            self._remarks["the kernels multiply in 16 bits"] = None
        if self._packed is not None:
            self._remarks["padded rows were left out of the original's ranges too"] = None
        if self._movement is not None:
            remark = f"last-bit changes move the original by {self._movement:.2g} (relative RMS)"
            self._remarks[f"{remark}, so the two were also compared value by value"] = None
        if unseen := [repr(name) for name in self._names if name not in self._seen]:
            self._remarks[f"{', '.join(unseen)} held only NaN or nothing"] = None
        if self._changed:
            self._remarks["the result has changed where onnxruntime was at fault"] = None
        return self._outcome(truth.engine.name)

    def _outcome(self, source: str) -> Verification:
        count = len(self._agreed_on)
        summary = f"{count} input set{'s' * (count > 1)}, with {describe_errors(self._errors)}"
        return Verification(
            "verified",
            "; ".join([f"{summary}, against {source}", *self._remarks]),
            self._agreed_on,
            finite(self._errors.largest),
            finite(self._errors.relative_rms),
            list(self._mended.values()) if self._changed else [],
        )


def describe_errors(errors: Errors) -> str:
    if not errors.largest:
        return "an error of 0"
    return f"an error of at most {errors.largest:.2g} (relative RMS {errors.relative_rms:.2g})"


def _distinct_values(data: Data) -> int:
    """0, 1, or 2 for any more. NaN is no value."""
    seen = set()
    for tensor in tensors_in(data):
        values = tensor[~np.isnan(tensor)] if dtypes.is_float(tensor.dtype) else tensor.ravel()
        if values.size:
            seen.add(values[0])
            if len(seen) > 1 or (values != values[0]).any():
                return 2
    return len(seen)


def _interface_difference(original: ir.Model, other: ir.Model) -> str | None:
    """How the names of inputs or outputs differ, if they do."""
    for kind, before, after in (
        ("inputs", required_inputs(original.graph), required_inputs(other.graph)),
        ("outputs", original.graph.outputs, other.graph.outputs),
    ):
        expected, actual = [value.name for value in before], [value.name for value in after]
        if actual != expected:
            return f"the {kind} are {actual}, expected {expected}"
    # From IR version 4 on, a caller may feed an input that has an initializer.
    optional = original.graph.inputs if original.ir_version >= 4 else ()
    kept = {value.name for value in other.graph.inputs}
    if lost := [value.name for value in optional if value.name not in kept]:
        return f"the result has lost the optional input {lost[0]!r}"
    return None

"""Choosing CUDA kernels for a model by trying them on this machine's GPU."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opwright.models.dtypes import Data
from opwright.models.errors import InputError, RunError
from opwright.models.graphs import all_nodes
from opwright.models.inputs import conform
from opwright.models.timing import race
from opwright.ops import catalog
from opwright.ops.machine import cuda_availability
from opwright.ops.record import Op
from opwright.report import CudaChoice, KernelTrial
from opwright.session import why_no_kernels
from opwright.verification import cuda_sessions
from opwright.verification.difference import Tolerance, measure, tensors_in, value_difference
from opwright.verification.inputs.sizes import Pins
from opwright.verification.inputs.trials import Purpose, trials
from opwright.verification.outcome import describe_inputs
from opwright.verification.randomness import repeatable

Feeds = Mapping[str, Data]
# Gives the model with these ops fused, or None if some node of it would not run.
Fuse = Callable[[frozenset[Op]], ir.Model | None]

# A smaller gain may be noise.
_LEAST_SPEED_UP = 1.02
# onnxruntime's own nodes round to TF32 by default. A kernel may add as much error again.
_ROOM_FOR_TF32 = 2
_TOLERANCE = Tolerance(by_column=True)


class _Case(NamedTuple):
    feeds: Feeds
    exact: list[Data]
    """What the unfused model gives with TF32 turned off."""
    usual: list[Data]


def choose(fuse: Fuse, given: Sequence[Feeds], pins: Pins) -> tuple[frozenset[Op], CudaChoice]:
    """Each op in turn joins those that were kept, and stays if the model is right and faster."""
    kept: frozenset[Op] = frozenset()
    if lacks := "; ".join(filter(None, [why_no_kernels(), *cuda_availability.obstacles()])):
        return kept, CudaChoice(lacks)
    if (best := fuse(kept)) is None:
        return kept, CudaChoice("some nodes cannot run on the GPU")
    try:
        cases = _cases(best, given, pins)
    except (InputError, RunError) as error:
        return kept, CudaChoice(f"the unfused model does not run on the GPU: {error}")
    timed, tried = max((case.feeds for case in cases), key=_size), []
    for op in (each for each in catalog.all_ops() if each.cuda and each.decompose):
        if (model := fuse(kept | {op})) is None or not (nodes := _count(op, model)):
            continue
        tried.append(trial := _try(op, nodes, model, best, cases, timed))
        if trial.is_kept:
            kept, best = kept | {op}, model
    return kept, CudaChoice(None, describe_inputs(timed), tried)


def _open(model: ir.Model, uses_tf32: bool) -> Callable[[Feeds], list[Data]]:
    return repeatable(model, functools.partial(cuda_sessions.open_on_cuda, use_tf32=int(uses_tf32)))


def _attempts(model: ir.Model, given: Sequence[Feeds], pins: Pins) -> Iterator[Iterator[Feeds]]:
    if given:
        return (iter([conform(feeds, model.graph)]) for feeds in given)
    return (each.feeds() for each in trials(model, pins) if each.purpose is Purpose.ALWAYS)


def _cases(unfused: ir.Model, given: Sequence[Feeds], pins: Pins) -> list[_Case]:
    exact, usual = _open(unfused, False), _open(unfused, True)
    cases, refusal = [], RunError("no input could be generated; give --inputs or --shape")
    for attempts in _attempts(unfused, given, pins):
        for feeds in attempts:
            try:
                cases.append(_Case(feeds, exact(feeds), usual(feeds)))
                break
            except RunError as error:
                refusal = error
    if not cases:
        raise refusal
    return cases


def _size(feeds: Feeds) -> int:
    return sum(map(np.size, itertools.chain(*map(tensors_in, feeds.values()))))


def _count(op: Op, model: ir.Model) -> int:
    return sum(catalog.find(node.domain, node.op_type) is op for node in all_nodes(model))


def _try(
    op: Op, nodes: int, model: ir.Model, without: ir.Model, cases: list[_Case], timed: Feeds
) -> KernelTrial:
    try:
        if fault := next(_faults(model, cases), None):
            return KernelTrial(op.name, nodes, False, f"wrong: {fault}")
        seconds = race(
            {
                each: functools.partial(cuda_sessions.for_timing, each, timed)
                for each in (model, without)
            }
        )
    except RunError as error:
        return KernelTrial(op.name, nodes, False, f"it fails: {error}")
    is_faster = seconds[model] * _LEAST_SPEED_UP < seconds[without]
    verdict = "right and faster" if is_faster else "right, but no faster"
    return KernelTrial(op.name, nodes, is_faster, verdict, seconds[model], seconds[without])


def _faults(model: ir.Model, cases: list[_Case]) -> Iterator[str]:
    """Without TF32 the usual tolerance holds. With it, so does the unfused model's own error."""
    for uses_tf32 in (False, True):
        run = _open(model, uses_tf32)
        for feeds, all_exact, all_usual in cases:
            for actual, exact, usual in zip(run(feeds), all_exact, all_usual, strict=True):
                difference = value_difference(actual, exact, _TOLERANCE)
                if difference and not (uses_tf32 and _is_as_close(actual, usual, exact)):
                    yield f"with {describe_inputs(feeds)}, {difference}"


def _is_as_close(actual: Data, usual: Data, exact: Data) -> bool:
    ours, theirs = (measure(each, exact, _TOLERANCE).relative_rms for each in (actual, usual))
    return bool(np.isfinite(ours)) and ours <= _ROOM_FOR_TF32 * theirs

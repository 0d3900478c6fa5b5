"""ONNX's node tests, and running one of them."""

import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.runner import Runner

from opwright.models.errors import RunError
from opwright.rewrites.targets.running.process import CrashError, Process

PASS = "pass"
WILL_NOT_LOAD = "will not load"
FAILS = "fails to run"
CRASH = "crash or hang"
WRONG = "wrong result"
REFUSED = "refused"
_LONGEST_DETAIL = 240


class NodeTest(NamedTuple):
    name: str
    model: onnx.ModelProto
    data_sets: list[tuple[list[Any], list[Any]]]
    """Inputs and expected outputs."""
    rtol: float
    atol: float


class Outcome(NamedTuple):
    status: str
    detail: str = ""


def node_tests(pattern: str = "") -> list[NodeTest]:
    with warnings.catch_warnings(action="ignore"):  # the tests overflow on purpose
        cases: list[Any] = collect_testcases()
    return [
        NodeTest(
            case.name,
            case.model,
            [(_as_data(inputs), _as_data(outputs)) for inputs, outputs in case.data_sets],
            case.rtol,
            case.atol,
        )
        for case in sorted(cases, key=lambda case: case.name)
        if re.search(pattern, case.name)
    ]


def _as_data(data: Any) -> Any:
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    if isinstance(data, Sequence):
        return [_as_data(each) for each in data]
    return None if data is None else np.asarray(data)


def run_test(process: Process, test: NodeTest, allows_cpu: bool = False) -> Outcome:
    """With the suite's own comparison and tolerances."""
    status = WILL_NOT_LOAD
    try:
        run = process.load(test.model, allows_cpu)
        for inputs, expected in test.data_sets:
            status = FAILS
            actual = run(feeds_of(test.model, inputs))
            status = WRONG
            if expected:  # a probe may only have to run
                _assert_similar(actual, expected, test)
    except CrashError as error:
        return failure(CRASH, error)
    except (RunError, AssertionError, TypeError, AttributeError) as error:  # if types differ
        return failure(status, error)
    return Outcome(PASS)


def feeds_of(model: onnx.ModelProto, inputs: Sequence[Any]) -> dict[str, Any]:
    stored = {tensor.name for tensor in model.graph.initializer}
    names = [value.name for value in model.graph.input if value.name not in stored]
    return dict(zip(names, inputs, strict=True))


def _assert_similar(actual: list[Any], expected: list[Any], test: NodeTest) -> None:
    np.testing.assert_equal(len(actual), len(expected))
    for got, wanted in zip(actual, expected, strict=True):
        if isinstance(wanted, list):  # the suite cannot compare a sequence that holds a scalar
            _assert_similar(got, wanted, test)
        else:
            Runner.assert_similar_outputs([wanted], [got], test.rtol, test.atol)


def failure(status: str, error: Exception) -> Outcome:
    return Outcome(status, " ".join(str(error).split())[-_LONGEST_DETAIL:])

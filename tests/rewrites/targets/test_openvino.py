"""The cases, rewritten for OpenVINO and run on it."""

import importlib.util

import onnx
import pytest

import opwright
from opwright.tools.targets.runtimes import RUNTIMES
from tests.api.test_cases import MENDABLE, assert_matches

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino"),
]


def run_on_openvino(model, feeds):
    return RUNTIMES["openvino"].load(model)(list(feeds.values()))


def has_tensor_outputs(case):
    outputs = onnx.load(case / "model.onnx").graph.output
    return all(each.type.HasField("tensor_type") for each in outputs)


@pytest.mark.parametrize(
    "case", list(filter(has_tensor_outputs, MENDABLE)), ids=lambda case: case.name
)
def test_case_matches_on_openvino(case):
    result = opwright.rewrite(case / "model.onnx", "openvino")
    assert_matches(run_on_openvino, result.to_proto(), case)

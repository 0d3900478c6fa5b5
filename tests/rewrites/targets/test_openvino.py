"""The cases, rewritten for OpenVINO and run on it."""

import importlib.util

import onnx
import pytest

import opwright
from opwright.tools.targets.environments import process_of
from tests.api.test_cases import MENDABLE, assert_matches

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino"),
]


def run_on_openvino(model, feeds):
    return process_of("openvino").load(model)(feeds)


def is_representable(case):
    """Not sequences, float64, or a Unique of nothing, on which OpenVINO crashes."""
    graph = onnx.load(case / "model.onnx").graph
    types = {each.type.tensor_type.elem_type for each in graph.output}
    is_plain = not types & {onnx.TensorProto.UNDEFINED, onnx.TensorProto.DOUBLE}
    return is_plain and case.name != "tf2onnx_safe_embedding_lookup_sparse_mean"


@pytest.mark.parametrize(
    "case", list(filter(is_representable, MENDABLE)), ids=lambda case: case.name
)
def test_case_matches_on_openvino(case):
    result = opwright.rewrite(case / "model.onnx", "openvino")
    assert_matches(run_on_openvino, result.to_proto(), case)

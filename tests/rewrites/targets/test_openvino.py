"""The cases, rewritten for OpenVINO and run on it."""

import importlib.util

import numpy as np
import onnx
import pytest

import opwright
from opwright.tools.targets.environments import process_of
from tests.api.test_cases import MENDABLE, assert_matches
from tests.rewrites.targets.limits import node
from tests.support import assert_same, run_stock

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs openvino"),
]


def run_on_openvino(model, feeds):
    return process_of("openvino").load(model)(feeds)


def is_representable(case):
    """Not sequences or float64."""
    graph = onnx.load(case / "model.onnx").graph
    types = {each.type.tensor_type.elem_type for each in graph.output}
    return not types & {onnx.TensorProto.UNDEFINED, onnx.TensorProto.DOUBLE}


@pytest.mark.parametrize(
    "case", list(filter(is_representable, MENDABLE)), ids=lambda case: case.name
)
def test_case_matches_on_openvino(case):
    result = opwright.rewrite(case / "model.onnx", "openvino")
    assert_matches(run_on_openvino, result.to_proto(), case)


def integers(dtype, lowest, *shape):
    return np.random.default_rng(0).integers(lowest, np.iinfo(dtype).max, shape, dtype)


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("MatMulInteger", [integers("u1", 200, 3, 2000), integers("u1", 200, 2000, 4)]),
        ("ConvInteger", [integers("u1", 200, 1, 400, 3, 3), integers("u1", 200, 2, 400, 2, 2)]),
        (
            "com.microsoft::MatMulInteger16",
            [integers("i2", -(2**15), 3, 40), integers("i2", -(2**15), 40, 4)],
        ),
    ],
)
def test_sums_that_float32_cannot_hold_stay_exact(op, inputs):
    model, feeds = node(op, *inputs)
    result = opwright.rewrite(model, "openvino", verify=False)
    assert_same(run_on_openvino(result.to_proto(), feeds), run_stock(model, feeds))


@pytest.mark.parametrize("values", [[], [[]], [5], [[3, -1, 3], [0, 2, 0]]], ids=str)
def test_unique_of_any_length(values):
    model, feeds = node("Unique", np.array(values, np.int64), outputs=4, is_dynamic=True)
    result = opwright.rewrite(model, "openvino", verify=False)
    assert_same(run_on_openvino(result.to_proto(), feeds), run_stock(model, feeds))

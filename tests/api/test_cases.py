"""Every model under tests/cases, against the outputs of the framework that it came from."""

import onnx
import pytest

import opwright
from tests.support import CASES, assert_same, data_sets, run_stock, run_with_kernels

MENDABLE = sorted([*CASES.glob("exports/*"), *CASES.glob("field/*")])
TOLERANCES = {"float16": 4e-3, "bfloat16": 2e-2, "float32": 1e-5, "float64": 1e-12}


def assert_matches(run, model, case):
    for feeds, expected in data_sets(case):
        tensors = [each for each in expected if not isinstance(each, list)]
        tolerance = max((TOLERANCES.get(each.dtype.name, 0) for each in tensors), default=0)
        assert_same(run(model, feeds), expected, tolerance)


@pytest.mark.parametrize("case", MENDABLE, ids=lambda case: case.name)
def test_portable_rewrite_matches_on_stock_onnxruntime(case):
    result = opwright.rewrite(case / "model.onnx")
    proto = result.to_proto()
    onnx.checker.check_model(proto, full_check=True)
    assert {entry.domain for entry in proto.opset_import} <= {"", "ai.onnx.ml"}
    assert_matches(run_stock, proto, case)
    assert opwright.rewrite(proto, verify=False).to_proto() == proto


@pytest.mark.parametrize("case", MENDABLE, ids=lambda case: case.name)
def test_fused_rewrite_matches_with_and_without_kernels(case):
    proto = opwright.rewrite(case / "model.onnx", "portable", fuse=True).to_proto()
    onnx.checker.check_model(proto, full_check=True)
    assert_matches(run_stock, proto, case)
    assert_matches(run_with_kernels, proto, case)
    assert opwright.rewrite(proto, "portable", fuse=True, verify=False).to_proto() == proto

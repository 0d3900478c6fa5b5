"""Fused files that earlier releases wrote. They are never regenerated: they must keep working."""

import pytest

import opwright
from tests.support import CASES, assert_same, data_sets, run_stock, run_with_kernels


@pytest.mark.parametrize("case", sorted(CASES.glob("stored/*")), ids=lambda case: case.name)
def test_a_stored_model_runs_and_can_be_made_portable(case):
    portable = opwright.rewrite(case / "model.onnx", verify=False)
    for feeds, expected in data_sets(case):
        assert_same(run_with_kernels(case / "model.onnx", feeds), expected, 1e-5)
        assert_same(run_stock(case / "model.onnx", feeds), expected, 1e-5)
        assert_same(run_stock(portable, feeds), expected, 1e-5)

"""Fused files that earlier releases wrote. They are never regenerated: they must keep working."""

import onnx
import pytest

import opwright
from tests.support import (
    CASES,
    assert_same,
    data_sets,
    kernels_that_ran,
    op_types,
    run_stock,
    run_with_kernels,
)


@pytest.mark.parametrize("case", sorted(CASES.glob("stored/*")), ids=lambda case: case.name)
def test_a_stored_model_runs_and_can_be_made_portable(case):
    portable = opwright.rewrite(case / "model.onnx", verify=False)
    for feeds, expected in data_sets(case):
        assert_same(run_with_kernels(case / "model.onnx", feeds), expected, 1e-5)
        assert_same(run_stock(case / "model.onnx", feeds), expected, 1e-5)
        assert_same(run_stock(portable, feeds), expected, 1e-5)


@pytest.mark.parametrize("case", sorted(CASES.glob("stored/*")), ids=lambda case: case.name)
def test_a_stored_model_gets_its_kernels_and_is_rewritten_without_overloads(case, tmp_path):
    stored = onnx.load(case / "model.onnx")
    again = opwright.rewrite(stored, fuse=True, verify=False).to_proto()
    assert not any(each.overload for each in (*again.functions, *again.graph.node))
    assert again.ir_version <= 9
    ((feeds, expected),) = data_sets(case)
    assert_same(run_stock(again, feeds), expected, 1e-5)
    for model in (stored, again):
        called = {name.partition("__")[0] for name in (each.name for each in model.functions)}
        assert called <= set(op_types(model)) & set(kernels_that_ran(model, feeds, tmp_path))

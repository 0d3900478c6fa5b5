"""Random graphs give the same results after a rewrite, going by ONNX's reference evaluator."""

import collections

import numpy as np
import onnx
import onnx.inliner
import pytest
from hypothesis import given, note, settings
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_23

import opwright
from opwright.rewrites import targets
from tests.api.random_graphs import models_and_feeds
from tests.support import assert_same, run_stock, run_with_kernels

SETUPS = [*((name, False) for name in targets.built_in_names()), (targets.CPU, True)]


class DequantizeLinear(DequantizeLinear_23):
    """The reference has none below opset 19. Later versions only add to it."""


def run_reference(model, feeds):
    inlined = onnx.inliner.inline_local_functions(model)
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(inlined, new_ops=[DequantizeLinear]).run(None, feeds)


@pytest.mark.parametrize(("target", "fuse"), SETUPS)
def test_a_rewrite_changes_no_result(target, fuse):
    rules = collections.Counter()

    @settings(max_examples=settings().max_examples // 10)
    @given(models_and_feeds())
    def check(case):
        rules.update(rules_used_on(*case, target, fuse))

    check()
    # A partial rewrite that left every node alone would give the same results too.
    assert len(rules.keys() - {"inline-function", "convert-opset"}) >= 2, rules


def rules_used_on(model, all_feeds, target, fuse):
    note(onnx.printer.to_text(model))
    runs_here = target in (targets.PORTABLE, targets.CPU)
    result = opwright.rewrite(model, target, fuse, verify=False, allow_partial=not runs_here)
    rewritten = result.to_proto()
    onnx.checker.check_model(rewritten, full_check=True)
    runs = [run_stock if runs_here else run_reference, *[run_with_kernels] * fuse]
    for feeds in all_feeds:
        expected = run_reference(model, feeds)
        for run in runs:
            assert_same(run(rewritten, feeds), expected, tolerance=1e-5)
    if runs_here:
        again = opwright.rewrite(rewritten, target, fuse, verify=False)
        assert again.report.changes == []
    return [change.rule for change in result.report.changes]

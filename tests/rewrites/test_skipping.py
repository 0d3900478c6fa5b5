"""A rule that is turned off may cost speed or a refusal, but never a result."""

import pytest

import opwright
from opwright.rewrites.engine.discovery import all_rules
from opwright.rewrites.engine.rule import Stage
from tests.api.test_cases import MENDABLE, assert_matches
from tests.support import parse, run_with_kernels

FUSIONS = {rule.name for rule in all_rules() if rule.stage is Stage.FUSE}
RULES = {rule.name for rule in all_rules()}


def rules_used(result):
    return RULES & {change.rule for change in result.report.changes}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[pytest.mark.slow] * ("attention" not in case.name))
        for case in MENDABLE
    ],
)
def test_results_agree_with_each_rule_on_and_off(case):
    model = case / "model.onnx"
    result = opwright.rewrite(model, fuse=True, verify=False)
    assert_matches(run_with_kernels, result, case)
    for name in sorted(rules_used(result)):
        try:
            without = opwright.rewrite(model, fuse=True, verify=False, skip=[name])
        except opwright.IllegalModelError:
            assert name not in FUSIONS
            continue
        assert name not in rules_used(without)
        assert_matches(run_with_kernels, without, case)


def test_an_unknown_rule_is_an_error():
    with pytest.raises(opwright.InputError, match="opwright rules"):
        opwright.rewrite(parse("g (float x) => (float y) {y = Relu(x)}"), skip=["relu"])


def test_no_two_rules_share_a_name():
    assert len(RULES) == len(all_rules())

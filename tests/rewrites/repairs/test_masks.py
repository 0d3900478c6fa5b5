"""Masks that overflow in float16, on ONNX's evaluator, which rounds as float16 hardware does."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import opwright
from tests.rewrites.lower.single_node import normal
from tests.support import assert_same, parse, run_stock

SELECTED = "bias = Where(hide, huge, zero) half = Cast<to=10>(bias)"
MASKINGS = {
    "added": f"{SELECTED} s = Add(x, half) y = Softmax(s)",
    "moved": f"""{SELECTED} t = Transpose(half) u = Transpose(t) s = Add(x, u) y = Softmax(s)""",
    "multiplied": """ones = Cast<to=1>(hide) bias = Mul(ones, huge) half = CastLike(bias, x)
                     s = Add(half, x) y = Softmax(s)""",
    "filled": "fill = Cast<to=10>(huge) s = Where(hide, fill, x) y = Softmax(s)",
    "cast first": """fill = Cast<to=10>(huge) ones = Cast<to=10>(hide) half = Mul(ones, fill)
                     s = Add(x, half) y = Softmax(s)""",
    "wide softmax": f"""{SELECTED} s = Add(x, half) w = Cast<to=1>(s) p = Softmax(w)
                        y = Cast<to=10>(p)""",
}


def masked(nodes, huge="-3.4028235e38"):
    return parse(
        f"""g (float16[3,4] x, bool[3,4] hide) => (float16[3,4] y)
        <float huge = {{{huge}}}, float zero = {{0}}> {{{nodes}}}"""
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("huge", ["-3.4028235e38", "-1e9"])
@pytest.mark.parametrize("name", MASKINGS)
def test_a_wholly_masked_row_is_finite(name, huge):
    model = masked(MASKINGS[name], huge)
    hide = np.array([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]], bool)
    feeds = {"x": normal(3, 4, dtype=np.float16), "hide": hide}
    assert np.isnan(ReferenceEvaluator(model).run(None, feeds)[0][0]).all()
    (finding,) = opwright.check(model).findings
    assert finding.runs and finding.mended
    assert opwright.check(model, "cpu").findings == []

    result = opwright.rewrite(model)
    assert "overflows" in result.report.repairs[0]
    scores = np.where(hide, np.float32(huge), feeds["x"])
    weights = np.exp(scores - scores.max(1, keepdims=True))
    expected = [(weights / weights.sum(1, keepdims=True)).astype(np.float16)]
    assert_same(ReferenceEvaluator(result.to_proto()).run(None, feeds), expected, 2e-3)
    assert_same(run_stock(result, feeds), expected, 2e-3)


def test_without_the_rule_there_is_only_a_warning():
    report = opwright.rewrite(masked(MASKINGS["added"]), skip=["keep-mask-in-float32"]).report
    assert report.changes == []
    assert "overflows" in report.warnings[0]


@pytest.mark.parametrize("huge", ["-65504", "-inf"])
def test_a_mask_that_float16_holds_is_left(huge):
    assert opwright.rewrite(masked(MASKINGS["added"], huge), verify=False).report.changes == []

import numpy as np
import pytest

import opwright
from opwright.verification.difference import first_difference
from tests.support import parse

ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("actual", "expected", "text"),
    [
        ([ONES], [ONES, ONES], "there are 1 values, expected 2"),
        ([ONES.astype(np.float64)], [ONES], "dtype is float64, expected float32"),
        ([ONES[None]], [ONES], "shape is [1, 3], expected [3]"),
        ([ONES * np.nan], [ONES], "3 of 3 values differ"),
        ([ONES * np.inf], [ONES * -np.inf], "it is inf, expected -inf"),
        ([ONES * 2e-12], [ONES * 1e-12], "values differ"),
        ([np.array(2**53 + 1)], [np.array(2**53)], "1 of 1 values differ"),
        ([[ONES]], [ONES], "it is a list, expected a ndarray"),
        ([np.float32([-1e9, -1e9, -1e9, 1, 3])], [np.float32([-1e9, -1e9, -1e9, 1, 2])], "at [4]"),
    ],
)
def test_differences_are_found(actual, expected, text):
    assert text in first_difference(actual, expected)


def test_rounding_zeros_and_nans_are_no_difference():
    expected = np.float32([np.nan, -0.0, np.inf, 1, 2, 1e-9])
    assert first_difference([np.float32([np.nan, 0, np.inf, 1.000001, 2, 0])], [expected]) is None


def masked(body):
    return parse(f"""g (float[b, n] x, bool[b, n] mask) => (float[?, ?] y)
        <float zero = {{0}}, int64[1] start = {{0}}, int64[1] seven = {{7}}, int64[1] axis = {{1}}>
        {{ {body} }}""")


@pytest.mark.parametrize(
    "body",
    [
        "y = Identity(x)",  # right if the mask is all false
        "y = Mul(x, zero)",  # right if it is all true
        "full = Where(mask, zero, x)  y = Slice(full, start, seven, axis)",  # right at small sizes
    ],
)
def test_generated_inputs_mix_masks_and_vary_sizes(body):
    outcome = opwright.verify(masked("y = Where(mask, zero, x)"), masked(body))
    assert outcome.status == "mismatch"
    assert not outcome


def test_pinned_shapes_are_used():
    model = masked("y = Where(mask, zero, x)")
    outcome = opwright.verify(model, model, shapes={"x": (4, 9)})
    assert outcome.input_shapes == [{"x": [4, 9], "mask": [4, 9]}] * 3


def test_indices_stay_inside_their_table():
    model, other = (
        parse(f"""g (int64[b, n] ids) => (float[b, n] y) <float[3] table = {{1, 2, {last}}}> {{
            y = Gather(table, ids) }}""")
        for last in (3, 4)
    )
    assert opwright.verify(model, model)
    assert opwright.verify(model, other).status == "mismatch"


def test_a_size_follows_from_a_reshape():
    model = parse("""g (float[n] x) => (float[13, 17] y) <int64[2] shape = {13, 17}> {
        y = Reshape(x, shape) }""")
    assert opwright.rewrite(model).report.verification.input_shapes == [{"x": [221]}] * 3


def test_other_names_are_a_mismatch():
    first, second = (parse(f"g (float[1] x) => (float[1] {y}) {{ {y} = Neg(x) }}") for y in "yz")
    assert "the outputs are ['z'], expected ['y']" in opwright.verify(first, second).detail


@pytest.mark.parametrize(
    "draw",
    [
        "noise = RandomNormalLike(x)",
        "noise = RandomUniformLike<seed = 7.0>(x)",
        "chance = Sigmoid(x)  noise = Bernoulli(chance)",
        "on = Constant<value = bool {1}>()  rate = Constant<value = float {0.5}>()"
        "  noise = Dropout(x, rate, on)",
    ],
)
def test_random_nodes_draw_alike_in_both_models_and_stay_random(draw):
    def model(fill):
        return masked(f"kept = Not(mask)  full = Where(kept, {fill})  {draw}  y = Add(full, noise)")

    result = opwright.rewrite(model("x, zero"), fuse=True)
    assert result.report.verification
    assert ("seed" in str(result.to_proto())) == ("seed" in draw)
    assert opwright.verify(model("zero, x"), result.model).status == "mismatch"


def test_a_model_that_is_not_near_itself_is_compared_value_by_value():
    def chaotic(scale):
        return masked(f"""scale = Constant<value = float {{{scale}}}>()
            gain = Constant<value = float {{1e9}}>()  scaled = Mul(x, scale)
            full = Where(mask, zero, scaled)  weights = Softmax(full)
            phase = Mul(weights, gain)  y = Sin(phase)""")

    result = opwright.rewrite(chaotic(0.3), fuse=True, shapes={"n": 300})
    assert "value by value" in result.report.verification.detail
    assert opwright.verify(chaotic(0.31), result.model).status == "mismatch"


def test_the_reference_sums_bfloat16_as_runtimes_do():
    model = parse("g (bfloat16[2, 4000] x) => (bfloat16[] y) { a = Abs(x)  y = ReduceMean(a) }")
    assert opwright.rewrite(model).report.verification.detail.endswith("against the ONNX reference")

import numpy as np
import onnxruntime
import pytest

import opwright
from opwright.verification.running import open_runner
from tests.support import (
    assert_same,
    kernels_that_ran,
    op_types,
    parse,
)

FILL = "filled = Where(mask, value, real)"


def chain(dtype="int8", scale=0.5, zero=3, fill=FILL, output="scale, zero", extra="", opset=18):
    return parse(
        f"""g ({dtype}[n] x, bool[m, 1] mask, float value, float unknown) => ({dtype}[m, n] y)
        <float scale = {{{scale}}}, {dtype} zero = {{{zero}}}, float tie = {{0.25}} {extra}> {{
            real = DequantizeLinear(x, scale, zero)
            {fill}
            y = QuantizeLinear(filled, {output})
        }}""",
        opset,
    )


def feeds_for(dtype, value):
    limits = np.iinfo(dtype)
    return {
        "x": np.arange(limits.min, limits.max + 1).astype(dtype),
        "mask": np.array([[True], [False]]),
        "value": np.array(value, np.float32),
        "unknown": np.array(0.5, np.float32),
    }


def assert_fuses_and_matches(model, all_feeds, count=1):
    fused = opwright.rewrite(model, fuse=True)
    assert op_types(fused).count("QuantizedMaskedFill") == count
    assert not {"DequantizeLinear", "QuantizeLinear"} & set(op_types(fused))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    original = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for with_kernels in (False, True):
        run = open_runner(fused.model, with_kernels)
        for feeds in all_feeds:
            assert_same(run(feeds), original.run(None, feeds))


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -3), ("uint8", 127)])
@pytest.mark.parametrize("scale", [0.5, 0.05, 0.0371])
def test_ties_and_saturation_are_those_of_quantize_linear(dtype, zero, scale):
    ties = np.float32((np.random.default_rng(0).integers(-140, 140, 8) + 0.5) * scale)
    near = [np.nextafter(ties, np.float32(side)) for side in (-1e9, 1e9)]
    values = np.concatenate([ties, *near, [1e9, -np.inf, np.inf, np.nan]])
    assert_fuses_and_matches(chain(dtype, scale, zero), [feeds_for(dtype, each) for each in values])


@pytest.mark.parametrize("opset", [10, 13, 21])
def test_a_run_of_fills_stays_in_integers(opset):
    fill = "once = Where(mask, real, tie) filled = Where(mask, value, once)"
    assert_fuses_and_matches(chain(fill=fill, opset=opset), [feeds_for("int8", 0.75)], count=2)


def test_an_absent_zero_point_is_zero():
    assert_fuses_and_matches(chain("uint8", zero=0, output="scale"), [feeds_for("uint8", 0.75)])


def test_the_kernel_runs(tmp_path):
    fused = opwright.rewrite(chain(), fuse=True)
    assert kernels_that_ran(fused, feeds_for("int8", 1), tmp_path) == ["QuantizedMaskedFill"]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output": "tie, zero"}, "different parameters"),
        ({"output": "scale, other", "extra": ", int8 other = {4}"}, "different parameters"),
        ({"output": "unknown, zero"}, "not a constant"),
        ({"scale": 1e37}, "changes values"),
        ({"scale": 0.0}, "changes values"),
        ({"dtype": "int16", "opset": 21}, "not int8 or uint8"),
        (
            {"output": "two, zeros", "extra": ", float[2] two = {0.5, 1}, int8[2] zeros = {3, 3}"},
            "more than one scale",
        ),
    ],
)
def test_a_round_trip_that_may_change_values_is_kept(options, reason):
    result = opwright.rewrite(chain(**options), fuse=True, verify=False)
    assert "QuantizedMaskedFill" not in op_types(result)
    assert [each for each in result.report.declined if reason in each.reason]

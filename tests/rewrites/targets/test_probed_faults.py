"""Faults that the node tests do not show, mended: on onnxruntime, and on each runtime when slow."""

import numpy as np
import onnx
import pytest

import opwright
from opwright.tools.targets.environments import process_of
from tests.support import assert_same, run_stock

CONSTANTS = """<float factor = {0.75}, float[4] scales = {1, 1, 1.5, 1.5}, float[2] ones = {1, 1},
    int64[3] groups = {0, 2, -1}, int64[8] pads = {0, 0, 1, 2, 0, 0, 2, 1}, int64[1] two = {2},
    int64[1] six = {6}, int64[1] end = {99}, int64[1] zero = {0}>"""
SHAPES = ((2, 4, 9, 6), (1, 4, 5, 8))


def pool(op, kernel, stride, pad, more=""):
    window = f"kernel_shape = {[kernel] * 2}, strides = {[stride] * 2}, pads = {[pad] * 4}"
    return f"y = {op}<ceil_mode = 1, {window} {more}>(x)"


COUNTING = ", count_include_pad = 1"
# The target, the rule that it calls for, and the nodes from x to y.
MODELS = [
    *(
        (target, "pool-without-ceil-mode", pool("AveragePool", *window, COUNTING))
        for target in ("onnxruntime@1.17", "openvino", "qnn")
        for window in ((3, 2, 1), (2, 2, 1), (2, 3, 0))
    ),
    *(
        (target, "pool-without-ceil-mode", pool("MaxPool", *window))
        for target in ("onnxruntime@1.17", "openvino")
        for window in ((2, 2, 1), (2, 3, 0))
    ),
    ("onnxruntime@1.17", "pool-without-ceil-mode", pool("AveragePool", 2, 2, 1)),
    ("tract", "elu-without-cancellation", "y = Celu<alpha = 2.0>(x)"),
    ("tract", "resize-as-gather", 'y = Resize<mode = "linear">(x, "", scales)'),
    ("opencv", "hide-from-fusion", "a = Div(x, factor) b = Elu(a) y = Mul(factor, b)"),
    (
        "opencv",
        "hide-from-fusion",
        """a = Reshape(x, groups) b = InstanceNormalization(a, ones, ones) shape = Shape(x)
        c = Reshape(b, shape) d = Mul(c, factor) y = Add(d, factor)""",
    ),
    ("opencv", "never-run-empty", "a = Slice(x, six, end, two) b = Relu(a) y = ReduceSum(b, two)"),
    ("qnn", "pad-as-gather", 'y = Pad<mode = "edge">(x, pads)'),
]
EVERY_MODEL = pytest.mark.parametrize(
    ("target", "rule", "body"), MODELS, ids=[f"{each[0]}-{each[1]}" for each in MODELS]
)


def model_of(body, dtype="float", constants=CONSTANTS):
    header = '<ir_version: 8, opset_import: ["": 17], producer_name: "pytorch">'
    signature = f"g ({dtype}[n,4,h,w] x) => ({dtype}[?,?,?,?] y)"
    return onnx.parser.parse_model(f"{header} {signature} {constants} {{ {body} }}")


def rewritten(model, target):
    static = {"static": True, "shapes": {"x": SHAPES[0]}} if target == "qnn" else {}
    return opwright.rewrite(model, target, verify=False, **static)


def assert_runs_the_same(run, model, target, tolerance):
    for shape in SHAPES[: 1 if target == "qnn" else None]:
        feeds = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        assert_same(run(feeds), run_stock(model, feeds), tolerance)


@EVERY_MODEL
def test_lowering_keeps_the_result(target, rule, body):
    result = rewritten(model := model_of(body), target)
    assert rule in {change.rule for change in result.report.changes}
    assert_runs_the_same(lambda feeds: run_stock(result, feeds), model, target, 1e-5)


@pytest.mark.slow
@EVERY_MODEL
def test_lowering_runs_on_the_target(target, rule, body):
    model, process = model_of(body), process_of(target)
    run = process.load(rewritten(model, target).to_proto())
    assert_runs_the_same(run, model, target, process.adapter.tolerance or 1e-5)


@pytest.mark.slow
def test_opencv_does_not_count_padding_in_a_file_from_pytorch():
    model = model_of(pool("AveragePool", 3, 2, 1))
    run = process_of("opencv").load(rewritten(model, "opencv").to_proto())
    assert_runs_the_same(run, model, "opencv", 1e-5)


@pytest.mark.parametrize("on_simulator", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_int8_is_split_and_joined_exactly_on_qnn(on_simulator):
    model = model_of("a, b = Split<axis = 1>(x) y = Concat<axis = 0>(b, a)", "int8", "")
    proto = rewritten(model, "qnn").to_proto()
    x = np.arange(np.prod(SHAPES[0])).astype(np.int8).reshape(SHAPES[0])
    run = process_of("qnn").load(proto) if on_simulator else lambda feeds: run_stock(proto, feeds)
    assert_same(run({"x": x}), [np.concatenate([x[:, 2:], x[:, :2]])])


def test_qnn_warns_that_a_value_near_a_tie_may_round_the_other_way():
    (warning,) = rewritten(model_of("y = Round(x)"), "qnn").report.warnings
    assert "one step away" in warning

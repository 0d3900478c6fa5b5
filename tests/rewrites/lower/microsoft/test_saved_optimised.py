"""Files that onnxruntime saved after optimising them, against the model before that."""

import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import opwright
from tests.rewrites.lower.single_node import normal
from tests.support import assert_same, op_types, parse, run_stock

NETWORK = """g (float[n, CHANNELS, h, w] x) => (float[n, 5] y, float[n, a, b, 20] z)
    <float[4] twice = {1, 1, 2, 2}> {
    first = Conv<pads = [1, 1, 1, 1]>(x, w1, b1)
    leaky = LeakyRelu<alpha = 0.1>(first)
    small = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(leaky)
    depthwise = Conv<pads = [1, 0, 1, 0], group = 32>(small, w2)
    gate = Sigmoid(depthwise)
    gated = Mul(depthwise, gate)
    grouped = Conv<group = 2>(gated, w3)
    residual = Add(grouped, small)
    positive = Relu(residual)
    joined = Concat<axis = 1>(positive, small)
    peaks = MaxPool<kernel_shape = [2, 2]>(joined)
    large = Resize<mode = "linear">(peaks, "", twice)
    last = Conv(large, w4)
    z = Transpose<perm = [0, 2, 3, 1]>(last)
    means = GlobalAveragePool(last)
    flat = Flatten(means)
    logits = Gemm(flat, w5)
    y = Tanh(logits) }"""


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("level", ["EXTENDED", "ALL"])
def test_becomes_standard_again(level, channels, tmp_path):
    model = parse(NETWORK.replace("CHANNELS", str(channels)), 17, 8)
    shapes = {"w1": (32, channels, 3, 3), "b1": (32,), "w2": (32, 1, 3, 1), "w3": (32, 16, 1, 1)}
    for name, shape in (shapes | {"w4": (20, 64, 1, 2), "w5": (20, 5)}).items():
        model.graph.initializer.append(numpy_helper.from_array(normal(*shape) / 8, name))
    options, path = onnxruntime.SessionOptions(), tmp_path / "saved.onnx"
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level}")
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert any(node.domain for node in onnx.load(path).graph.node)
    assert opwright.check(path, "cpu")
    result, feeds = opwright.rewrite(path), {"x": normal(2, channels, 10, 14)}
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert not any(node.domain for node in result.model.graph)
    assert op_types(result).count("Conv") == 4
    assert_same(run_stock(result, feeds), run_stock(model, feeds), 2e-5)

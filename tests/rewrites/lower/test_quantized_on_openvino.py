"""ONNX's own quantized ops on OpenVINO, which has kernels for them but misreads some forms."""

import numpy as np
import pytest
from onnx import helper

import opwright
from tests.rewrites.lower.quantized_nodes import assert_within_a_step, grid, integers, weights
from tests.rewrites.lower.single_node import Stored, normal, run_openvino, single_node
from tests.support import assert_same, parse, run_stock

pytestmark = pytest.mark.slow
TYPES = [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]
any_types = pytest.mark.parametrize(("dtype", "weight_type"), TYPES)
any_scales = pytest.mark.parametrize("scales", [(), (1,), (6,)])


def assert_matches(op, inputs, outputs=1, share=0.01, **attributes):
    model, feeds = single_node(op, inputs, outputs, is_dynamic=False, **attributes)
    expected = run_stock(model, feeds)
    for value, array in zip(model.graph.output, expected, strict=True):
        code = helper.np_dtype_to_tensor_dtype(array.dtype)
        value.type.CopyFrom(helper.make_tensor_type_proto(code, array.shape))
    proto = opwright.rewrite(model, "openvino").to_proto()
    assert_within_a_step(run_openvino(proto, feeds), expected, share=share)


@any_types
@any_scales
@pytest.mark.parametrize("group", [1, 6])
def test_qlinear_conv(group, scales, dtype, weight_type):
    zeros = Stored(np.full(scales, 3, weight_type))
    kernels = [weights(weight_type, 6, 6 // group, 3, 3), grid(np.int8, 0.01, *scales)[0], zeros]
    bias = Stored(np.arange(6, dtype=np.int32) * 999)
    inputs = [integers(dtype, 2, 6, 6, 6), *grid(dtype, 0.1), *kernels, *grid(dtype, 0.9), bias]
    assert_matches("QLinearConv", inputs, group=group, pads=[1, 0, 1, 2])


@any_types
@any_scales
@pytest.mark.parametrize("batch", [(), (6,)])
def test_qlinear_matmul(batch, scales, dtype, weight_type):
    b = [weights(weight_type, *batch, 6, 6), *grid(weight_type, 0.01, *scales)]
    if batch and scales == (6,):
        b[1:] = grid(weight_type, 0.01, *batch, 1, *scales)
    assert_matches(
        "QLinearMatMul", [integers(dtype, 6, 6, 6), *grid(dtype, 0.1), *b, *grid(dtype, 0.3)]
    )


@any_types
@any_scales
def test_integer_products(scales, dtype, weight_type):
    zeros = [grid(dtype, 1)[1], grid(weight_type, 1, *scales)[1]]
    assert_matches("MatMulInteger", [integers(dtype, 2, 6, 6), weights(weight_type, 6, 6), *zeros])
    if scales != (6,):  # which onnxruntime does not take
        inputs = [integers(dtype, 2, 6, 6, 6), weights(weight_type, 6, 6, 3, 3), *zeros]
        assert_matches("ConvInteger", inputs, pads=[1, 0, 1, 2])


@pytest.mark.parametrize("x", [normal(9, 99), abs(normal(99)), -abs(normal(99))])
def test_dynamic_quantization(x):
    assert_matches("DynamicQuantizeLinear", [x], 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_average_pool_that_counts_its_padding(dtype):
    inputs = [integers(dtype, 2, 8, 8, 8), *grid(dtype, 0.1), *grid(dtype, 0.07)]
    window = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1}
    # Without the rewrite, the borders are dozens of steps off.
    assert_matches("com.microsoft::QLinearAveragePool", inputs, share=0.5, **window)


@pytest.mark.parametrize("dtype", ["uint16", "int16"])
def test_a_sixteen_bit_pair_still_clips(dtype):
    text = f"""g (float[4, 64] x) => (float[4, 64] y) <float s = {{1e-5}}, {dtype} z = {{900}}> {{
        q = QuantizeLinear(x, s, z)
        d = DequantizeLinear(q, s, z)
        y = Neg(d) }}"""
    model, feeds = parse(text, 21), {"x": normal(4, 64)}
    proto = opwright.rewrite(model, "openvino").to_proto()
    assert_same(run_openvino(proto, feeds), run_stock(model, feeds), 2e-5)

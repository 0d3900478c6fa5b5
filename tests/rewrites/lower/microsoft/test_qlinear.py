import numpy as np
import pytest

from tests.rewrites.lower.quantized_nodes import assert_lowers, grid, integers, weights
from tests.rewrites.lower.single_node import Stored, normal

either_type = pytest.mark.parametrize("dtype", [np.uint8, np.int8])
with_and_without_zeros = pytest.mark.parametrize("has_zero", [True, False])
either_layout = pytest.mark.parametrize("channels_last", [0, 1])


@either_type
@pytest.mark.parametrize(("op", "scale"), [("QLinearAdd", 0.3), ("QLinearMul", 2)])
def test_binary(op, scale, dtype):
    a, b = ([integers(dtype, *shape), *grid(dtype, 0.1)] for shape in ((4, 1, 9), (5, 9)))
    assert_lowers(op, [*a, *b, *grid(dtype, scale)])
    assert_lowers(op, [*a, *b, grid(dtype, scale)[0]])


@either_type
@with_and_without_zeros
@pytest.mark.parametrize(
    ("op", "attributes"),
    [("QLinearSigmoid", {}), ("QLinearLeakyRelu", {}), ("QLinearLeakyRelu", {"alpha": 0.3})],
)
def test_activations(op, attributes, dtype, has_zero):
    grids = (grid(dtype, scale, has_zero=has_zero) for scale in (0.02, 0.01))
    assert_lowers(op, [integers(dtype, 3, 99), *next(grids), *next(grids)], **attributes)


@either_type
@pytest.mark.parametrize("scale", [1 / 256, 1 / 255, 0.0071])
@pytest.mark.parametrize(("opset", "axis"), [(13, None), (13, 1), (11, 1), (11, None)])
def test_softmax(opset, axis, scale, dtype):
    result = [Stored(np.float32(scale)), Stored(dtype(np.iinfo(dtype).min))]
    inputs = [integers(dtype, 9, 4, 5), *grid(dtype, 0.02), *result]
    assert_lowers("QLinearSoftmax", inputs, opset=opset, axis=axis)


@either_type
def test_concat_and_where(dtype):
    a, b = ([integers(dtype, 7, 9), *grid(dtype, scale)] for scale in (0.1, 0.2))
    assert_lowers("QLinearConcat", [*grid(dtype, 0.15), *a, *b, *a], axis=-1)
    assert_lowers("QLinearWhere", [normal(7, 1) > 0, *a, *b, *grid(dtype, 0.15)])


@either_type
@either_layout
@pytest.mark.parametrize(
    "attributes",
    [
        {"kernel_shape": [3]},
        {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "strides": [2, 1]},
        {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
        {"kernel_shape": [2, 3], "auto_pad": "SAME_LOWER"},
    ],
)
def test_average_pool(attributes, channels_last, dtype):
    x = integers(dtype, 2, *[8] * (1 + len(attributes["kernel_shape"])))
    inputs = [x, *grid(dtype, 0.1), *grid(dtype, 0.07)]
    assert_lowers("QLinearAveragePool", inputs, channels_last=channels_last, **attributes)


@either_type
@either_layout
def test_global_average_pool(channels_last, dtype):
    inputs = [integers(dtype, 3, 5, 4, 6), *grid(dtype, 0.1), *grid(dtype, 0.03)]
    assert_lowers("QLinearGlobalAveragePool", inputs, channels_last=channels_last)


@either_type
@either_layout
def test_conv(channels_last, dtype):
    kernels = [weights(np.int8, 6, 2, 3, 3), grid(np.int8, 0.01, 6)[0], Stored(np.int8(0))]
    x = integers(dtype, *((2, 7, 6, 4) if channels_last else (2, 4, 7, 6)))
    inputs = [x, *grid(dtype, 0.1), *kernels, *grid(dtype, 0.3), Stored(np.arange(6, dtype="i4"))]
    assert_lowers("QLinearConv", inputs, channels_last=channels_last, group=2, pads=[1, 0, 1, 2])


@pytest.mark.parametrize(
    ("dtype", "weight_type"), [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]
)
@pytest.mark.parametrize(
    ("scales", "bias", "is_float", "attributes"),
    [
        ((), None, False, {}),
        ((8,), (8,), False, {"transB": 1}),
        ((8,), (8,), False, {"alpha": 0.5}),
        ((8,), (8, 1), True, {"transA": 1, "alpha": 2.0}),
        ((1,), (), True, {}),
    ],
)
def test_gemm(scales, bias, is_float, attributes, dtype, weight_type):
    b = [weights(weight_type, 8, 8), *grid(weight_type, 0.01, *scales)]
    c = None if bias is None else Stored(np.asarray(integers(np.int16, *bias) // 4, np.int32))
    inputs = [
        integers(dtype, 8, 8),
        *grid(dtype, 0.05),
        *b,
        c,
        *([] if is_float else grid(dtype, 0.2)),
    ]
    assert_lowers("QGemm", inputs, **attributes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize(("scales", "axis"), [((), None), ((5,), None), ((4,), 0), ((6,), -1)])
def test_quantize_and_dequantize(scales, axis, dtype):
    assert_lowers("QuantizeLinear", [normal(4, 5, 6), *grid(dtype, 0.01, *scales)], axis=axis)
    inputs = [integers(dtype, 4, 5, 6), *grid(dtype, 0.01, *scales)]
    assert_lowers("DequantizeLinear", inputs, axis=axis)


def test_quantize_and_dequantize_without_zero_points():
    assert_lowers("QuantizeLinear", [normal(4, 5), Stored(np.float32(0.01))])
    assert_lowers("DequantizeLinear", [integers(np.int32, 4, 5), Stored(np.float32(0.01))])

import numpy as np
import pytest

import opwright
from tests.rewrites.lower.quantized_nodes import assert_inferred, assert_lowers, integers
from tests.rewrites.lower.single_node import Stored, normal, single_node
from tests.support import assert_same, run_stock


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, None) for name in (None, "Relu", "Tanh", "Sigmoid", "HardSwish")),
        ("LeakyRelu", [0.2]),
        ("Clip", [-0.5, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(activation, parameters):
    inputs = [normal(2, 4, 5, 6), Stored(normal(6, 2, 3, 3)), Stored(normal(6)), normal(2, 6, 3, 4)]
    attributes = {"group": 2, "strides": [2, 1], "pads": [1, 0, 1, 0], "activation": activation}
    for count in (2, 4):
        assert_lowers("FusedConv", inputs[:count], activation_params=parameters, **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, "") for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
        *((name, "alpha") for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        *((name, "alpha beta") for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")),
        ("Selu", "alpha gamma"),
    ],
)
def test_fused_gemm(activation, parameters):
    given = {f"activation_{name}": 0.3 + at for at, name in enumerate(parameters.split())}
    inputs = [normal(3, 4), Stored(normal(5, 4)), Stored(normal(5))]
    assert_lowers(
        "FusedGemm", inputs, activation=activation, transB=1, alpha=0.5, beta=2.0, **given
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_channels_last_max_pool(dtype):
    window = {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 0, 0], "ceil_mode": 1}
    assert_lowers("NhwcMaxPool", [integers(dtype, 2, 7, 7, 3)], **window)


def assert_matches_torch(op, inputs, expected, **attributes):
    """For ops without a CPU kernel. Verification checks their NumPy references on the way."""
    model, feeds = single_node(
        f"com.microsoft::{op}", inputs, len(expected), 17, False, **attributes
    )
    expected = [each.numpy() for each in expected]
    assert_inferred(model, expected)
    assert_same(run_stock(opwright.rewrite(model), feeds), expected, 2e-5)


def test_channels_last_conv():
    torch = pytest.importorskip("torch")
    x, kernels, bias = normal(2, 5, 6, 4), normal(6, 3, 2, 2), normal(6)
    first = [torch.from_numpy(each).permute(0, 3, 1, 2) for each in (x, kernels)]
    y = torch.conv2d(*first, torch.from_numpy(bias), padding=1, groups=2).permute(0, 2, 3, 1)
    inputs, window = [x, Stored(kernels), Stored(bias)], {"pads": [1] * 4, "group": 2}
    assert_matches_torch("NhwcConv", inputs, [y], **window)
    assert_matches_torch("NhwcFusedConv", inputs, [y.relu()], activation="Relu", **window)


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("activation", [0, 1])
def test_group_norm(activation, channels_last):
    torch = pytest.importorskip("torch")
    x, gamma, beta, skip, bias = arrays = [
        normal(2, 6, 3, 4),
        normal(6),
        normal(6),
        normal(2, 6),
        normal(6),
    ]

    def laid_out(image):
        return image.permute(0, 2, 3, 1).contiguous() if channels_last else image

    def normalized(image):
        y = torch.group_norm(image, 3, torch.from_numpy(gamma), torch.from_numpy(beta), 0.01)
        return laid_out(y * y.sigmoid() if activation else y)

    given = {"groups": 3, "epsilon": 0.01, "activation": activation, "channels_last": channels_last}
    image, total = torch.from_numpy(x), torch.from_numpy(x + (skip + bias)[..., None, None])
    inputs = [laid_out(image).numpy(), *arrays[1:]]
    assert_matches_torch("GroupNorm", inputs[:3], [normalized(image)], **given)
    assert_matches_torch("SkipGroupNorm", inputs, [normalized(total), laid_out(total)], **given)


def test_bias_add():
    torch = pytest.importorskip("torch")
    inputs = [normal(2, 3, 4), normal(4), normal(2, 3, 4)]
    assert_matches_torch("BiasAdd", inputs, [sum(map(torch.from_numpy, inputs))])

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import opwright
from tests.support import assert_same, parse, run_stock

RANDOM = np.random.default_rng(0)


def lowered(op, x, *weights, **attributes):
    """The op in float64, with every size of its input unknown but the channels."""
    sizes = ",".join(["N", str(x.shape[1]), *"DHW"[: x.ndim - 2]])
    outputs = ",".join("?" * x.ndim)
    model = parse(f"g (double[{sizes}] x) => (double[{outputs}] y) {{y = {op}(x)}}", opset=19)
    for name, array in zip("wb", weights, strict=False):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.numpy(), name))
        model.graph.node[0].input.append(name)
    model.graph.node[0].attribute.extend(
        onnx.helper.make_attribute(*each) for each in attributes.items()
    )
    return run_stock(opwright.rewrite(model, verify=False), {"x": x.numpy()})


def normal(*shape):
    return torch.from_numpy(RANDOM.normal(size=shape))


@pytest.mark.parametrize(
    ("rank", "stride", "dilation", "pad", "groups"),
    [(1, 1, 1, 0, 1), (1, 3, 2, 2, 2), (2, 2, 1, 1, 4), (2, 1, 2, 3, 1), (3, 2, 1, 1, 2)],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_convolutions_match_torch_in_float64(rank, stride, dilation, pad, groups, is_transposed):
    kernel, x, bias = [3, 2, 2][:rank], normal(2, 4, *[9, 8, 5][:rank]), normal(8)
    ours = {"strides": [stride] * rank, "dilations": [dilation] * rank, "pads": [pad] * 2 * rank}
    theirs = {"stride": stride, "dilation": dilation, "padding": pad, "groups": groups}
    if is_transposed:
        op, name, weights = "ConvTranspose", "conv_transpose", normal(4, 8 // groups, *kernel)
        ours["output_padding"] = theirs["output_padding"] = [stride - 1] * rank
    else:
        op, name, weights = "Conv", "conv", normal(8, 4 // groups, *kernel)
    expected = getattr(functional, f"{name}{rank}d")(x, weights, bias, **theirs)
    assert_same(lowered(op, x, weights, bias, group=groups, **ours), [expected.numpy()], 1e-13)


@pytest.mark.parametrize(("auto_pad", "pads"), [("SAME_UPPER", (1, 2)), ("SAME_LOWER", (2, 1))])
def test_same_padding_on_an_axis_of_unknown_size(auto_pad, pads):
    x, weights = normal(1, 2, 7), normal(3, 2, 4)
    expected = functional.conv1d(functional.pad(x, pads), weights, stride=2)
    actual = lowered("Conv", x, weights, strides=[2], auto_pad=auto_pad)
    assert_same(actual, [expected.numpy()], 1e-13)


def test_an_empty_batch():
    assert_same(lowered("Conv", normal(0, 2, 7), normal(3, 2, 4)), [np.zeros((0, 3, 4))])


@pytest.mark.parametrize("counts_padding", [0, 1])
def test_average_pool_matches_torch_in_float64(counts_padding):
    x = normal(2, 3, 7, 6)
    expected = functional.avg_pool2d(x, 3, 2, 1, count_include_pad=bool(counts_padding))
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    actual = lowered("AveragePool", x, count_include_pad=counts_padding, **window)
    assert_same(actual, [expected.numpy()], 1e-13)

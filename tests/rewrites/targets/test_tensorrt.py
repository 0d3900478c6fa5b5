"""The limits of TensorRT's parser, as its source has them. TensorRT itself is not run."""

import ml_dtypes
import numpy as np
import pytest

import opwright
from tests.rewrites.lower.microsoft.test_matmul_nbits import quantised
from tests.rewrites.lower.single_node import normal
from tests.rewrites.targets.limits import (
    assert_kept,
    assert_lowered,
    assert_refused,
    each_of,
    node,
    recurrent,
    stored,
    weights,
)
from tests.support import assert_same, parse, run_stock

IMAGE, ROWS, HEADS = normal(2, 3, 7, 8), normal(3, 8), normal(1, 2, 3, 8)
CODES, HALF = np.int8([[-3, 0, 7]]), stored(0.5, np.float32)
WINDOW = {"kernel_shape": [2, 3], "pads": [1, 0, 1, 2], "strides": [2, 1]}
COMPUTED_AXES = """g (float[3, 8] x) => (float[3, 1] y) <int64 one = {1}, int64[1] first = {0}>
{ axes = Unsqueeze(one, first) y = ReduceSum(x, axes) }"""


def resize(*scales, **attributes):
    return node("Resize", IMAGE, None, stored(scales, np.float32), **attributes)


KEPT = {
    "pooling in one dimension": node("MaxPool", IMAGE[0], kernel_shape=[2]),
    "cubic": resize(1, 1, 2, 2, mode="cubic"),
    "trilinear": resize(1, 2, 2, 2, mode="linear"),
    "the largest k": node("TopK", normal(4000), stored([3840]), outputs=2),
    "Attention": node("Attention", HEADS, HEADS, HEADS, opset=23, is_causal=1),
    "RMSNormalization": node("RMSNormalization", ROWS, weights(8), opset=24),
    "symmetric": node("QuantizeLinear", ROWS, HALF, stored(0, np.int8), opset=23),
    "NonZero of a mask": node("NonZero", ROWS > 0),
}
LOWERED = {
    "dilated maximum": node("MaxPool", IMAGE - 9, dilations=[2, 2], **WINDOW),
    "dilated average": node("AveragePool", IMAGE, dilations=[2, 2], **WINDOW),
    "a zero point": node("DequantizeLinear", CODES, HALF, stored(3, np.int8)),
    "a negative scale": node("DequantizeLinear", CODES, stored(-0.5, np.float32)),
    "odd nibbles": node("DequantizeLinear", stored([1, 2, 3], ml_dtypes.int4), HALF, opset=21),
    "a norm's statistics": node("LayerNormalization", ROWS, weights(8), outputs=3),
    "softcap": node("Attention", HEADS, HEADS, HEADS, opset=23, softcap=2.0),
    "a cache": node("Attention", *[HEADS] * 3, None, HEADS, HEADS, outputs=3, opset=23),
    "capitals": node("Einsum", ROWS, ROWS, equation="Ad,Bd->AB"),
    "computed axes": (parse(COMPUTED_AXES), {"x": ROWS}),
}
REFUSED = {
    "indices": (node("MaxPool", IMAGE, outputs=2, **WINDOW), "only its first output"),
    "p": (node("LpPool", IMAGE, p=3, **WINDOW), "p=3"),
    "a large k": (node("TopK", normal(4000), stored([3841]), outputs=2), "at most 3840"),
    "a mapping": (
        resize(1, 1, 2, 2, coordinate_transformation_mode="half_pixel_symmetric"),
        "half_pixel_symmetric",
    ),
    "antialias": (resize(1, 1, 0.5, 0.5, mode="linear", antialias=1), "antialias"),
    "aspect ratio": (
        node(
            "Resize", IMAGE, None, None, stored([2, 3, 4, 4]), keep_aspect_ratio_policy="not_larger"
        ),
        "not_larger",
    ),
    "directions": (recurrent("RNN", directions=2, activations=["Tanh", "Relu"]), "both directions"),
    "varying axes": (node("ReduceSum", ROWS, np.array([1])), "stored in the file"),
    "unnamed axes": (node("Squeeze", HEADS, is_dynamic=True), "needs its axes"),
    "a dynamic eye": (node("EyeLike", ROWS, is_dynamic=True), "static shape"),
    "a complex signal": (node("STFT", normal(1, 9, 2), stored(2), weights(4)), "real signals"),
}


@each_of(KEPT)
def test_kept(case):
    assert_kept("tensorrt", *case)


@each_of(LOWERED)
def test_lowered(case):
    assert_lowered("tensorrt", *case)


@each_of(REFUSED)
def test_refused(case):
    (model, _), cause = case
    assert_refused("tensorrt", model, cause)


def test_cubic_interpolation_of_three_axes():
    model, _ = resize(1, 2, 2, 2, mode="cubic")
    (finding,) = opwright.check(model, "tensorrt").findings
    assert "last two cubically" in finding.cause


def test_indices_that_nothing_reads_are_dropped():
    model, feeds = node("MaxPool", IMAGE, outputs=2, **WINDOW)
    del model.graph.output[1]
    assert_lowered("tensorrt", model, feeds)


@pytest.mark.parametrize(
    ("target", "opset"), [("tensorrt", None), ("tensorrt", 17), ("portable", 17)]
)
@pytest.mark.parametrize("zeros", [None, "packed"])
def test_four_bit_weights_that_ask_for_eight_bit_activations(target, opset, zeros):
    """They are multiplied in floats, as the same node without that wish is."""
    model, feeds = quantised(depth=1024, zeros=zeros, accuracy_level=4)
    exact, _ = quantised(depth=1024, zeros=zeros)
    del exact.graph.initializer[:]
    exact.graph.initializer.extend(model.graph.initializer)
    result = opwright.rewrite(model, target, opset=opset)
    assert_same(run_stock(result, feeds), run_stock(exact, feeds), 1e-4)

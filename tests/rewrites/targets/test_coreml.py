"""The limits of the Core ML provider, as its source has them. Core ML itself is not run."""

import numpy as np

from tests.rewrites.lower.single_node import normal
from tests.rewrites.targets.limits import (
    assert_kept,
    assert_lowered,
    assert_refused,
    each_of,
    node,
    stored,
    weights,
)

IMAGE, ROWS, CHANNELS = normal(2, 3, 6, 8), normal(3, 8), stored([1, 2, 3], np.float32)
NEAREST = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


def resize(*scales, **attributes):
    return node("Resize", IMAGE, None, stored(scales, np.float32), **attributes)


KEPT = {
    "Gather": node("Gather", weights(5, 4), np.array([[1, 4]]), is_dynamic=True),
    "a scalar index": node("Gather", IMAGE, stored(1)),
    "Pad": node("Pad", IMAGE, stored([0, 1, 2, 0, 1, 0, 0, 3])),
    "a reflection": node("Pad", IMAGE, stored([0, 0, 2, 1] * 2), mode="reflect"),
    "BatchNormalization": node("BatchNormalization", IMAGE, *[CHANNELS] * 4),
    "ReduceMin": node("ReduceMin", IMAGE, stored([1])),
    "Pow in float16": node("Pow", ROWS.astype(np.float16), stored(2, np.float16)),
    "slopes": node("PRelu", IMAGE, weights(3, 1, 1)),
    "doubling": resize(1, 1, 2, 2, **NEAREST),
    "halving": resize(1, 1, 1 / 3, 0.5, mode="linear"),
}
LOWERED = {
    "nothing": node("Relu", normal(0, 2)),
    "a dilated pool": node("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 1]),
    "the last maximum": node("ArgMax", np.float32([[1, 3, 3]]), axis=1, select_last_index=1),
    "a scaled product": node(
        "Gemm", ROWS, weights(2, 8), weights(2), alpha=0.5, beta=2.0, transB=1
    ),
    "a bias for each row": node("Gemm", ROWS, weights(8, 2), weights(3, 2)),
    "a varying scale": node("LayerNormalization", ROWS, normal(8)),
    "a repeated edge": node("Pad", IMAGE, stored([0, 0, 2, 1] * 2), mode="edge"),
    "a reflected channel": node("Pad", IMAGE, stored([0, 1, 0, 0] * 2), mode="reflect"),
    "padding": node("ConvTranspose", IMAGE, weights(3, 2, 3, 3), pads=[1, 0, 1, 0]),
    "output_padding": node(
        "ConvTranspose",
        IMAGE,
        weights(3, 2, 3, 3),
        pads=[1] * 4,
        strides=[2, 2],
        output_padding=[1, 1],
    ),
    "an integer exponent": node("Pow", ROWS, stored(2)),
    "a long axis": node("Conv", normal(1, 1, 16385), weights(1, 1, 1)),
    "cropping": node("Pad", ROWS, stored([0, -1, 0, 0])),
    "a fraction": resize(1, 1, 1.5, 1.5, mode="linear"),
    "channels": resize(1, 2, 1, 1, **NEAREST),
    "rounding": resize(1, 1, 2, 2),
    "cubic": resize(1, 1, 2, 2, mode="cubic"),
    "a new version": node("Transpose", ROWS, opset=25),
    "int32": node("Add", np.int32([1, 2]), np.int32([3, 4])),
}
REFUSED = {
    "rank 6": (node("Relu", normal(1, 2, 1, 2, 1, 2)), "rank over 5"),
    "a varying shape": (node("Reshape", ROWS, np.array([8, 3])), "'shape' is a constant"),
    "a dynamic Reshape": (node("Reshape", ROWS, stored([-1]), is_dynamic=True), "--static"),
    "varying axes": (node("ReduceSum", ROWS, np.array([1])), "'axes' is a constant"),
    "varying pads": (node("Pad", ROWS, np.array([1, 1, 1, 1])), "'pads' is a constant"),
    "varying positions": (node("GatherND", ROWS, np.array([[1]])), "'indices' is a constant"),
    "varying statistics": (
        node("BatchNormalization", IMAGE, CHANNELS, CHANNELS, normal(3), CHANNELS),
        "'input_mean' is a constant",
    ),
    "a vector": (node("MatMul", ROWS, normal(8)), "a matrix and a vector"),
    "indices": (node("MaxPool", IMAGE, outputs=2, kernel_shape=[2, 2]), "only its first output"),
}


@each_of(KEPT)
def test_kept(case):
    assert_kept("coreml", *case)


@each_of(LOWERED)
def test_lowered(case):
    assert_lowered("coreml", *case)


@each_of(REFUSED)
def test_refused(case):
    (model, _), cause = case
    assert_refused("coreml", model, cause)

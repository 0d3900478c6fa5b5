"""The CUDA provider's fallbacks to the CPU, as its source has them. Nothing runs on a GPU here."""

import numpy as np
import pytest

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
from tests.support import op_types

TIES = np.float32([[1, 3, 3, 1], [2, 2, 2, 2], [0, 0, 5, 0]])
IMAGE = normal(2, 4, 5, 6), weights(4, 3, 3, 4), weights(3)

KEPT = {
    "first maximum": node("ArgMax", TIES, axis=1),
    "even padding": node("ConvTranspose", *IMAGE, pads=[1, 2, 1, 2]),
    "LSTM": recurrent("LSTM", directions=2, activations=["Sigmoid", "Tanh", "Tanh"] * 2),
    "GRU": recurrent("GRU", linear_before_reset=1),
    "a function that the CPU has no kernel for": node("CenterCropPad", TIES, stored([2, 2])),
}
LOWERED = {
    "last maximum": node("ArgMax", TIES, axis=1, select_last_index=1),
    "last minimum": node("ArgMin", TIES, axis=-2, keepdims=0, select_last_index=1, is_dynamic=True),
    "no padding": node("ConvTranspose", *IMAGE, strides=[3, 4], auto_pad="SAME_UPPER"),
    "a function that the CPU takes first": node("Celu", TIES - 2),
}
REFUSED = {
    "activations": (recurrent("RNN", activations=["Relu"]), "default activations"),
    "alpha": (recurrent("LSTM", activation_alpha=[0.5]), "default activations"),
    "clip": (recurrent("LSTM", clip=3.0), "has a clip"),
    "coupled gates": (recurrent("LSTM", input_forget=1), "input_forget"),
    "peepholes": (recurrent("LSTM", *[None] * 4, weights(1, 9)), "peepholes"),
    "late reset": (recurrent("GRU", linear_before_reset=0), "linear_before_reset"),
}


@each_of(KEPT)
def test_kept(case):
    assert_kept("cuda", *case)


@each_of(LOWERED)
def test_lowered(case):
    assert_lowered("cuda", *case)


@each_of(REFUSED)
def test_refused(case):
    (model, _), cause = case
    assert_refused("cuda", model, cause)


@pytest.mark.parametrize(
    "padding",
    [
        {"pads": [0, 1, 2, 0]},
        {"pads": [0, 1, 2, 0], "output_padding": [1, 2], "dilations": [2, 1]},
        {"auto_pad": "SAME_UPPER"},
        {"auto_pad": "SAME_LOWER"},
    ],
    ids=str,
)
def test_uneven_padding_is_cropped_off_afterwards(padding):
    case = node("ConvTranspose", *IMAGE, strides=[2, 3], **padding)
    assert op_types(assert_lowered("cuda", *case)) == ["ConvTranspose", "Slice"]

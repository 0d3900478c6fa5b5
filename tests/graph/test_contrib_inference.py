"""Types and shapes past ops that no rule lowers. The lowerings' own tests cover the others."""

import numpy as np
import onnx_shape_inference as inference
import pytest

from opwright.graph import contrib_inference
from opwright.models.providers import CPU_PROVIDER
from opwright.rewrites.targets.onnxruntime_cpu import registry
from tests.rewrites.lower.quantized_nodes import assert_inferred, grid, weights
from tests.rewrites.lower.single_node import Stored, int32, normal, single_node
from tests.support import run_stock

LSTM_WEIGHTS = [weights(np.int8, 1, 4, 8), weights(np.int8, 1, 2, 8)]
LSTM_GRID = [grid(np.int8, 0.1, 1)[0], Stored(np.zeros(1, np.int8))]


def test_every_op_with_a_cpu_kernel_has_a_shape_rule():
    inference.registry.collect()
    assert not [
        op
        for domain, op in registry(CPU_PROVIDER)
        if domain.startswith("com.microsoft")
        and f"{domain}::{op}" not in contrib_inference._SHAPES
        and inference.registry.get(domain, op, version=1) is None
    ]


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "attributes"),
    [
        (
            "ConvTransposeWithDynamicPads",
            [normal(1, 2, 3, 3), normal(2, 1, 2, 2), np.int64([0] * 4)],
            1,
            {},
        ),
        (
            "CropAndResize",
            [normal(1, 2, 4, 4), np.float32([[0, 0, 1, 1]] * 3), int32([0] * 3), int32([2, 2])],
            1,
            {},
        ),
        (
            "DynamicQuantizeLSTM",
            [normal(5, 3, 4), *LSTM_WEIGHTS, *[None] * 5, *LSTM_GRID * 2],
            3,
            {"hidden_size": 2},
        ),
        ("DynamicTimeWarping", [normal(3, 4)], 1, {}),
        ("Inverse", [normal(2, 3, 3)], 1, {}),
        ("MurmurHash3", [int32([1, 2])], 1, {}),
        ("MurmurHash3", [int32([1, 2])], 1, {"positive": 0}),
        ("NGramRepeatBlock", [np.int64([[1, 2, 1]]), normal(1, 5)], 1, {"ngram_size": 2}),
        ("UnfoldTensor", [normal(2, 9, 3)], 1, {"dim": 1, "size": 4, "step": 2}),
        ("Unique", [np.float32([1, 2, 1])], 3, {}),
    ],
)
def test_agrees_with_the_kernel(op, inputs, outputs, attributes):
    model, feeds = single_node(f"com.microsoft::{op}", inputs, outputs, 17, False, **attributes)
    assert_inferred(model, run_stock(model, feeds))


@pytest.mark.parametrize(
    ("op", "x", "outputs", "attributes"),
    [
        ("Scaler", int32([[1, 2]]), 1, {"offset": [1.0], "scale": [2.0]}),
        ("OneHotEncoder", np.int64([[1, 2]]), 1, {"cats_int64s": [1, 2, 3]}),
        ("CategoryMapper", np.int64([1]), 1, {"cats_int64s": [1], "cats_strings": ["a"]}),
        ("LinearRegressor", normal(3, 2), 1, {"coefficients": [1.0, 2.0]}),
        (
            "LinearClassifier",
            normal(3, 2),
            2,
            {"coefficients": [1.0, 2.0], "intercepts": [0.0], "classlabels_ints": [0, 1]},
        ),
    ],
)
def test_machine_learning_ops_agree_with_the_kernel(op, x, outputs, attributes):
    model, feeds = single_node(f"ai.onnx.ml::{op}", [x], outputs, **attributes)
    assert_inferred(model, run_stock(model, feeds))

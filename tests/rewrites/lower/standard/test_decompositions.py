"""Each op at an opset that lacks it, against ONNX's reference."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import opwright
from tests.rewrites.lower.single_node import Stored, int32, lowered, normal, single_node
from tests.support import assert_same, op_types, run_stock

X = normal(2, 5, 8)
HEADS = normal(2, 4, 3, 8)
KEYS = [normal(2, 2, 5, 8), normal(2, 2, 5, 6)]
ANGLES = [normal(9, 2), normal(9, 2), np.array([[0, 5, 2], [1, 1, 7]])]
SOME_ROWS_HIDDEN = normal(2, 1, 3, 5) > np.array([[9], [0], [-1]])
INTEGERS = np.array([[127, -128, 5], [-7, 127, 0]], np.int8)

# The op, its opset, an older one, inputs, the number of outputs, and attributes.
CASES = [
    ("Attention", 23, 17, [HEADS, *KEYS, SOME_ROWS_HIDDEN], 1, {"softcap": 2.0}),
    ("Attention", 23, 13, [X, X, X], 1, {"q_num_heads": 2, "kv_num_heads": 2, "is_causal": 1}),
    ("Attention", 24, 18, [HEADS, *KEYS, normal(3, 9), *KEYS], 3, {"is_causal": 1}),
    ("Attention", 24, 18, [HEADS, *KEYS, None, None, None, np.array([2, 5])], 1, {"is_causal": 1}),
    ("Attention", 25, 23, [HEADS, *KEYS], 1, {"left_window_size": 1, "right_window_size": 1}),
    ("RotaryEmbedding", 23, 13, [HEADS, *ANGLES], 1, {"rotary_embedding_dim": 4}),
    ("RotaryEmbedding", 23, 13, [X[:, :3], *ANGLES], 1, {"num_heads": 2, "interleaved": 1}),
    ("RMSNormalization", 23, 13, [X, normal(5, 8)], 1, {"axis": 1}),
    ("LayerNormalization", 17, 11, [X, normal(8), normal(8)], 3, {}),
    ("Gelu", 20, 11, [X], 1, {}),
    ("Gelu", 20, 11, [X], 1, {"approximate": "tanh"}),
    ("Split", 18, 11, [X], 3, {"axis": 1, "num_outputs": 3}),
    ("Split", 13, 11, [X, np.array([1, 0, 7])], 3, {"axis": -1}),
    ("Shape", 15, 11, [X], 1, {"start": -2}),
    ("Reshape", 14, 13, [X[:0], Stored(np.array([4, 0, 0, 3]))], 1, {"allowzero": 1}),
    ("Softmax", 13, 11, [X], 1, {"axis": 0}),
    ("Pad", 18, 13, [X, np.array([1, 2, 0, 3]), None, Stored(np.array([-1, 0]))], 1, {}),
    ("Trilu", 14, 11, [X, np.array(-1)], 1, {}),
    ("Trilu", 14, 11, [X], 1, {"upper": 0}),
    ("Resize", 18, 13, [HEADS, None, None, np.array([5, 6])], 1, {"axes": [3, 2]}),
    ("Resize", 18, 11, [HEADS, None, np.float32([2])], 1, {"axes": [2], "mode": "linear"}),
    ("Pow", 15, 11, [X, Stored(np.array(3))], 1, {}),
    ("Unsqueeze", 13, 11, [X, Stored(np.array([-1]))], 1, {}),
    ("DequantizeLinear", 19, 11, [INTEGERS, normal(3), np.int8([1, -2, 3])], 1, {}),
    ("DequantizeLinear", 21, 13, [INTEGERS, normal(2, 2)], 1, {"block_size": 2}),
    ("Mod", 28, 13, [X, normal(8)], 1, {}),
    ("GatherND", 29, 13, [X, int32([[1, -2]])], 1, {}),
    ("ScatterND", 29, 18, [X, int32([[1], [-1]]), normal(2, 5, 8)], 1, {"reduction": "mean"}),
    (
        "ScatterElements",
        29,
        18,
        [INTEGERS, np.array([[0, 0, 2], [0, 1, 1]]), INTEGERS[::-1].copy()],
        1,
        {"reduction": "mean", "axis": 1},
    ),
    ("TensorScatter", 24, 13, [X, normal(2, 2, 8), np.array([4, 1])], 1, {"mode": "circular"}),
]


@pytest.mark.parametrize(
    ("op", "opset", "older", "inputs", "outputs", "attributes"), CASES, ids=[c[0] for c in CASES]
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_matches_the_reference(op, opset, older, inputs, outputs, attributes, is_dynamic):
    model, feeds = single_node(op, inputs, outputs, opset, is_dynamic, **attributes)
    proto = lowered(model, older)
    assert proto.opset_import[0].version == older
    assert_same(run_stock(proto, feeds), ReferenceEvaluator(model).run(None, feeds), 1e-5)


@pytest.mark.parametrize("op", ["Log1p", "Expm1"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_log1p_and_expm1_keep_their_digits(op, dtype):
    limits = np.finfo(dtype)
    sizes = np.concatenate([np.geomspace(float(limits.tiny), 1, 2000), np.linspace(0, 9, 2000)])
    x = np.concatenate([sizes, -sizes, [np.inf, -np.inf, np.nan, limits.max]]).astype(dtype)
    (actual,) = run_stock(lowered(single_node(op, [x], opset=29)[0]), {"in0": x})
    with np.errstate(all="ignore"):
        expected = getattr(np, op.lower())(x.astype(np.float64)).astype(dtype)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=4 * limits.eps, atol=0)
    np.testing.assert_array_equal(np.signbit(actual[x == 0]), np.signbit(x[x == 0]))


@pytest.mark.parametrize("shape", [(4, 0, 0, 3), (2, 1, 3, 2)])
def test_a_reshape_to_sizes_that_may_be_zero(shape):
    x = normal(6, int(np.prod(shape)) // 6)
    model, feeds = single_node("Reshape", [x, np.array(shape)], 1, 14, False, allowzero=1)
    assert_same(run_stock(lowered(model, 13), feeds), [x.reshape(shape)])


def test_attention_stays_where_it_runs():
    model, _ = single_node("Attention", [HEADS, *KEYS], opset=24, is_causal=1)
    assert op_types(opwright.rewrite(model, verify=False)) == ["Attention"]


def test_a_batch_first_lstm():
    inputs = [X, normal(1, 12, 8), normal(1, 12, 3), None, None, normal(2, 1, 3), normal(2, 1, 3)]
    model, feeds = single_node("LSTM", inputs, 3, hidden_size=3, layout=1)
    swapped = [x.swapaxes(0, 1).copy() if i in (0, 5, 6) else x for i, x in enumerate(inputs)]
    steps, *states = run_stock(*single_node("LSTM", swapped, 3, hidden_size=3))
    expected = [steps.transpose(2, 0, 1, 3), *(state.swapaxes(0, 1) for state in states)]
    assert_same(run_stock(lowered(model, 13), feeds), expected)

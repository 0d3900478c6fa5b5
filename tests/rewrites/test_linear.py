"""Products with constant weights, in a model that has attention. The oracle is float64 NumPy."""

import numpy as np
import onnx
import pytest

import opwright
from tests.support import assert_same, op_types, parse, run_stock, run_with_kernels

ATTENTION = """keys = Transpose<perm = [1, 0]>(t)  scores = MatMul(t, keys)
    weights = Softmax(scores)  attended = MatMul(weights, t)"""
RANDOM = np.random.default_rng(0)
WEIGHTS = (RANDOM.standard_normal((301, 288)) / 16).astype(np.float32)
BIAS = RANDOM.standard_normal(288, np.float32)


def model_of(body, attention=ATTENTION):
    model = parse(f"""g (float[m, 301] x, float[m, 288] r, float[1, 288] row, float[3, 4] t)
        => (float[m, 288] y, float[3, 4] attended) {{ {attention}  {body} }}""")
    for name, array in (("w", WEIGHTS), ("wt", WEIGHTS.T), ("b", BIAS)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize(
    ("body", "addends", "adds_left"),
    [
        ("y = MatMul(x, w)", [], 0),
        ("p = MatMul(x, w)  q = Add(b, p)  y = Add(r, q)", ["b", "r"], 0),
        ("p = Gemm<transB = 1>(x, wt, b)  y = Add(p, r)", ["b", "r"], 0),
        ("p = MatMul(x, w)  y = Add(p, row)", ["row"], 1),
    ],
)
def test_products_and_their_addends(body, addends, adds_left):
    result = opwright.rewrite(model_of(body), fuse=True)
    assert (op_types(result).count("Linear"), op_types(result).count("Add")) == (1, adds_left)
    proto = result.to_proto()
    for rows in (*range(10), 1031):
        shapes = {"x": (rows, 301), "r": (rows, 288), "row": (1, 288), "t": (3, 4)}
        feeds = {name: RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        expected = feeds["x"].astype(float) @ WEIGHTS + sum(
            feeds.get(name, BIAS) for name in addends
        )
        for run in (run_with_kernels, run_stock):
            assert_same(run(proto, feeds)[:1], [expected.astype(np.float32)], 1e-5)


def test_other_products_and_other_models_are_left_alone():
    scaled = model_of("y = Gemm<alpha = 2.0>(x, w, b)")
    without_attention = model_of("y = MatMul(x, w)", "attended = Neg(t)")
    for model in (scaled, without_attention):
        assert "Linear" not in op_types(opwright.rewrite(model, fuse=True, verify=False))

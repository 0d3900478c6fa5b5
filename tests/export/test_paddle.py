"""Needs `pip install paddlepaddle && pip install --no-deps paddle2onnx`."""

import numpy as np
import pytest

import opwright
from tests.support import CASES, assert_same, data_sets, op_types, run_stock, run_with_kernels

pytestmark = pytest.mark.slow


@pytest.fixture
def paddle():
    pytest.importorskip("paddle2onnx")
    return pytest.importorskip("paddle")


def layer_of(paddle, function):
    class Calling(paddle.nn.Layer):
        def forward(self, x, m):
            return function(x, m)

    return Calling()


def specs(paddle, shape, dtype="float32"):
    return [paddle.static.InputSpec(shape, dtype, "x"), paddle.static.InputSpec(shape, "bool", "m")]


def assert_matches(paddle, layer, path, shapes, dtype="float32", tolerance=0, run=run_stock):
    random = np.random.default_rng(1)
    for shape in shapes:
        feeds = {
            "x": (random.normal(size=shape) * 5).astype(dtype),
            "m": random.random(shape) < 0.5,
        }
        expected = paddle.utils.flatten(layer(*map(paddle.to_tensor, feeds.values())))
        assert_same(run(path, feeds), [each.numpy() for each in expected], tolerance)


@pytest.mark.parametrize("fuse", [False, True])
def test_masked_fill_and_all_four_splits(paddle, fuse, tmp_path):
    class Layer(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.linear = paddle.nn.Linear(5, 5)

        def forward(self, x, m):
            y = paddle.masked_fill(self.linear(x), m, -1e9)
            return (
                *paddle.tensor_split(y, 3, axis=1),
                *paddle.hsplit(y, [1, 4]),
                *y.vsplit(2),
                *paddle.dsplit(y.masked_fill(m[:, :1], 0.5), 3),
            )

    layer, path, original = Layer(), tmp_path / "model.onnx", paddle.masked_fill
    opwright.export_paddle(layer, specs(paddle, [None, None, 5]), path, fuse=fuse)
    assert paddle.masked_fill is original and layer.training and "forward" not in vars(layer)
    assert ("MaskedFill" in op_types(path)) == fuse
    shapes = [(2, 7, 5), (5, 9, 5), (3, 2, 5)]
    assert_matches(paddle, layer, path, shapes, tolerance=1e-5, run=run_with_kernels)


def test_indices_follow_paddle_where_it_differs_from_numpy(paddle, tmp_path):
    def function(x, m):
        y = x.masked_fill(m, 0)
        return (
            paddle.tensor_split(y, [-10], axis=1),
            y.tensor_split(indices=[5, 2, -1, 50], dim=-1),
            paddle.tensor_split(y, [paddle.shape(x)[1] // 2], 1),
        )

    layer, path = layer_of(paddle, function), tmp_path / "model.onnx"
    opwright.export_paddle(layer, specs(paddle, [2, None]), path)
    assert_matches(paddle, layer, path, [(2, length) for length in range(1, 15)])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int64", 2**53 + 1), ("float64", 0.1), ("float32", -np.inf), ("int32", -2.7), ("bool", 1)],
)
def test_a_fill_is_exact_and_may_be_in_place(paddle, dtype, value, tmp_path):
    class Layer(paddle.nn.Layer):
        def forward(self, x, m):
            y = x.clone()
            y.masked_fill_(m, value)
            return y, paddle.masked_fill(x[0], m[:, :1], value)

    layer, path = Layer(), tmp_path / "model.onnx"
    example = [paddle.ones([3, 4], dtype), paddle.ones([3, 4], "bool")]
    opwright.export_paddle(layer, example, path, input_spec=specs(paddle, [None, None], dtype))
    assert_matches(paddle, layer, path, [(5, 11)], dtype)


@pytest.mark.parametrize(
    "name",
    [
        "paddle300_masked_fill_int64",
        "paddle_hsplit_indices_dynamic",
        "paddle_tensor_split_indices_basic_dynamic",
    ],
)
def test_a_source_that_was_exported_wrongly_is_right_on_its_data_sets(paddle, name, tmp_path):
    class Layer(paddle.nn.Layer):
        def forward(self, x, m=None):
            if "masked_fill" in name:
                return paddle.masked_fill(x, m, 2**53 + 1)
            return paddle.hsplit(x, [1, 4]) if "hsplit" in name else x.tensor_split([1, 4], 1)

    sets = list(data_sets(CASES / "wrong_at_export" / name))
    given = [
        paddle.static.InputSpec([None] * x.ndim, x.dtype.name, key) for key, x in sets[0][0].items()
    ]
    opwright.export_paddle(Layer(), given, tmp_path / "model.onnx")
    for feeds, expected in sets:
        assert_same(run_stock(tmp_path / "model.onnx", feeds), expected)


def test_an_op_that_paddle2onnx_lacks_is_an_error_and_not_an_abort(paddle, tmp_path):
    layer = layer_of(paddle, lambda x, m: paddle.lgamma(x).masked_fill(m, 0))
    with pytest.raises(opwright.IllegalModelError, match="lgamma"):
        opwright.export_paddle(layer, specs(paddle, [2, 2]), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())

"""--precision 16. The oracle is float64 NumPy."""

import numpy as np
import onnx
import pytest

import opwright
from opwright.ops.builtin.linear_layer16 import definition
from opwright.rewrites.fuse.linear import precision
from opwright.verification.difference import Tolerance, value_difference
from tests.support import assert_same, cli, kernels_that_ran, op_types, run_stock, run_with_kernels
from tests.verification.models import model, normal

DEPTH, COLUMNS = 384, 288
WEIGHTS, BIAS = normal(DEPTH, COLUMNS) / 16, normal(COLUMNS)


def layer(weights=WEIGHTS):
    depth, columns = weights.shape
    text = f"g (float[n, {depth}] x) => (float[n, {columns}] y) {{ y = Gemm(x, w, b) }}"
    return model(text, w=weights, b=np.resize(BIAS, columns))


@pytest.fixture(scope="module")
def rounded():
    return opwright.rewrite(layer(), fuse=True, precision=16)


def exact(x, weights=WEIGHTS):
    with np.errstate(all="ignore"):
        return (x.astype(np.float64) @ weights + BIAS).astype(np.float32)


def row_errors(actual, x):
    """Of each row's products, as a relative RMS."""
    (y,), products = actual, x.astype(np.float64) @ WEIGHTS
    assert (y.dtype, y.shape) == (np.float32, products.shape)
    return np.linalg.norm(y - products - BIAS, axis=1) / np.linalg.norm(products, axis=1)


def test_it_is_never_the_default():
    assert op_types(opwright.rewrite(layer(), fuse=True)) == ["LinearLayer"]


def test_the_kernel_is_near_and_the_stored_body_is_exact(rounded, tmp_path):
    feeds = {"x": normal(77, DEPTH)}
    assert [name.partition("__")[0] for name in kernels_that_ran(rounded, feeds, tmp_path)] == [
        "LinearLayer16"
    ]
    assert row_errors(run_with_kernels(rounded, feeds), feeds["x"]).max() < 3e-4
    assert row_errors(run_stock(rounded, feeds), feeds["x"]).max() < 1e-6
    assert rounded.to_proto().ByteSize() < 1.01 * layer().ByteSize()
    assert "16 bits" in rounded.report.verification.detail


def test_rows_of_any_size_and_outlier_channels_keep_their_accuracy(rounded):
    x = normal(24, DEPTH) * np.resize(np.float32([1, 1e3, 1e9, 1e15, 1, 1]), (24, 1))
    x[4, 7], x[5, [3, 200]] = 3000, -60
    assert 1e-5 < row_errors(run_with_kernels(rounded, {"x": x}), x).max() < 4e-4


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 1e30, 0])
def test_an_odd_row_gives_what_float32_gives_and_spoils_no_other(rounded, odd):
    x = normal(40, DEPTH)
    x[17] = 0
    x[17, 5] = odd
    assert_same(run_with_kernels(rounded, {"x": x}), [exact(x)], 2e-3)


def test_rows_that_equal_the_columns_do_not_overflow_the_sums():
    weights = np.sign(normal(4096, 256))
    x = np.ascontiguousarray(np.concatenate([weights.T[:8], -weights.T[:8]]))
    result = opwright.rewrite(layer(weights), fuse=True, precision=16, verify=False)
    (y,) = run_with_kernels(result, {"x": x})
    assert_same([y - BIAS[:256]], [x @ weights], 1e-3)


def test_weights_that_cannot_be_rounded_stay_in_float32():
    weights = WEIGHTS.copy()
    weights[3, 3] = np.inf
    result = opwright.rewrite(layer(weights), fuse=True, precision=16, verify=False)
    assert op_types(result) == ["LinearLayer"]
    assert any("infinity" in each.reason for each in result.report.declined)


def test_odd_sizes_and_a_column_of_zeros_are_rounded_too():
    weights = normal(1031, 75)
    weights[:, 40] = 0
    result = opwright.rewrite(layer(weights), fuse=True, precision=16, verify=False)
    for rows in (13, 530):
        x = normal(rows, 1031, seed=1)
        (y,), products = run_with_kernels(result, {"x": x}), x.astype(np.float64) @ weights
        assert (y.dtype, y.shape) == (np.float32, products.shape)
        assert 1e-5 < np.linalg.norm(y - BIAS[:75] - products) / np.linalg.norm(products) < 4e-4
        assert (y[:, 40] == BIAS[40]).all()


def test_verification_catches_a_defect_of_the_kernel(monkeypatch):
    # With these, the int32 sums may overflow.
    monkeypatch.setattr(precision, "scales_of", lambda weights: definition.scales_of(weights) / 2)
    weights = np.sign(normal(DEPTH, COLUMNS))
    with pytest.raises(opwright.MismatchError, match="on opwright's kernels"):
        opwright.rewrite(layer(weights), fuse=True, precision=16, inputs={"x": weights.T[:16]})


def test_verification_holds_the_stored_body_to_the_usual_bound():
    scaled = layer(WEIGHTS * np.float32(1.0005))  # far inside the kernel's own bound
    other = opwright.rewrite(scaled, fuse=True, precision=16, verify=False)
    outcome = opwright.verify(layer(), other.model)
    assert (outcome.status, "on onnxruntime" in outcome.detail) == ("mismatch", True)


def test_the_bound_on_the_whole_output_is_tighter_than_that_on_one_value():
    expected, bound = normal(50, 64), Tolerance(rounded_to_16_bits=True)
    assert value_difference(expected * np.float32(1.003), expected, bound) is None
    assert "relative RMS" in value_difference(expected * np.float32(1.007), expected, bound)


def test_the_command_takes_the_option(tmp_path):
    onnx.save(layer(), tmp_path / "in.onnx")
    rewrite = ("rewrite", "in.onnx", "-o", "out.onnx")
    assert "relative RMS" in cli(*rewrite, "--fuse", "--precision", 16, cwd=tmp_path).stdout
    assert op_types(tmp_path / "out.onnx") == ["LinearLayer16"]
    for options in (("--precision", 16), ("--fuse", "--precision", 8)):
        refusal = cli(*rewrite, *options, cwd=tmp_path)
        assert (refusal.returncode, "--precision" in refusal.stderr) == (2, True)

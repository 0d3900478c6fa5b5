"""Running a result on the target's own runtime."""

import importlib.util
import sys
import venv
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest

import opwright
from opwright.rewrites.targets.runtimes.onnxruntime import releases
from opwright.tools.targets.environments import process_of
from opwright.verification.comparison import Sample
from opwright.verification.on_target import Trial
from opwright.verification.running import STOCK
from tests.support import assert_same, cli, parse, run_stock

RELU = parse("g (float[N,3] x) => (float[N,3] y) {y = Relu(x)}")
FILL = "g (bool[4] m, int64[4] x) => (int64[4] y) <int64 v = {{{}}}> {{y = Where(m, v, x)}}"
needs_openvino = pytest.mark.skipif(not importlib.util.find_spec("openvino"), reason="needs it")


@needs_openvino
def test_the_report_says_where_it_ran_and_where_it_did_not(tmp_path):
    onnx.save(RELU, tmp_path / "in.onnx")
    names = [f"--target={each}" for each in ("openvino", "tensorrt", "onnxruntime@1.17")]
    printed = cli("rewrite", "in.onnx", "-o", "out.onnx", *names, cwd=tmp_path).stdout
    printed = " ".join(printed.split())
    assert "Also ran on openvino 20" in printed
    assert "Not run on tensorrt itself: opwright has no way to run it" in printed
    assert "Not run on onnxruntime@1.17 itself: the release that is installed is" in printed


@needs_openvino
def test_a_result_that_differs_only_on_the_target_is_refused():
    model = parse(FILL.format(7))
    feeds = {"m": np.zeros(4, bool), "x": np.int64([1, 2, 3, 2**40])}
    with pytest.raises(opwright.MismatchError, match=r"differs on openvino .* at output 'y'"):
        opwright.rewrite(model, "openvino", inputs=feeds)


def test_a_result_that_the_target_will_not_load_is_refused(tmp_path):
    (tmp_path / "hopeful.toml").write_text('extends = "cpu"\n[ops]\nWhere = true')
    model = parse("g (bool[4] m, int16[4] x) => (int16[4] y) {y = Where(m, x, x)}")
    with pytest.raises(opwright.MismatchError, match="does not load on onnxruntime"):
        opwright.rewrite(model, tmp_path / "hopeful.toml")


def test_a_named_environment_is_used_or_is_an_error(tmp_path):
    name = releases.nearest(onnxruntime.__version__)
    if name.endswith(onnxruntime.__version__.rpartition(".")[0]):
        (run,) = opwright.rewrite(RELU, name, runtime_env=sys.executable).report.on_targets
        assert (run.ran_on, run.largest_error) == (f"onnxruntime {onnxruntime.__version__}", 0)
    venv.create(tmp_path, symlinks=True)
    with pytest.raises(opwright.InputError, match="No module named"):
        opwright.rewrite(RELU, name, runtime_env=tmp_path)
    with pytest.raises(opwright.InputError, match="there is no environment"):
        opwright.rewrite(RELU, name, runtime_env=tmp_path / "absent")


@pytest.mark.parametrize(
    "text",
    [
        FILL.format(2**31),
        FILL.format(-(2**63)),
        "g (int64[4] x) => (int64[4] y) <int64 v = {4294967296}> {y = Add(x, v)}",
        """g (bool[4] m, int64[4] x) => (int64[4] y) <int64 v = {1048576}>
            {w = Mul(v, v) y = Where(m, w, x)}""",
        "g (int64[1] n) => (int64[N] y) {y = ConstantOfShape<value = int64[1] {4294967296}>(n)}",
        "g (bool[4] m, double[4] x) => (double[4] y) <double v = {1e300}> {y = Where(m, v, x)}",
    ],
)
def test_a_constant_over_32_bits_is_refused_for_openvino_without_a_run(text):
    with pytest.raises(opwright.IllegalModelError, match="does not fit"):
        opwright.rewrite(parse(text), "openvino", verify=False)


@needs_openvino
def test_huge_bounds_and_the_largest_int32_are_right_on_openvino():
    model = parse(f"""g (int64[N] x, int64[1] start) => (int64[M] y)
        <int64[1] end = {{{2**63 - 1}}}, int64 v = {{{2**31 - 1}}}, int64 zero = {{0}}>
        {{s = Slice(x, start, end) c = Min(s, end) m = Less(c, zero) y = Where(m, v, c)}}""")
    proto = opwright.rewrite(model, "openvino", verify=False).to_proto()
    actual = process_of("openvino").load(proto)({"x": np.int64([1, -2, 3]), "start": np.int64([1])})
    assert_same(actual, [np.int64([2**31 - 1, 3])])


def _residual_sum(result_scale):
    return parse(f"""g (float[1,8,16,16] x) => (float[1,8,16,16] y)
        <float s = {{0.03}}, float t = {{0.05}}, float u = {{{result_scale}}}, uint8 z = {{128}}>
        {{a = QuantizeLinear(x, s, z) b = DequantizeLinear(a, s, z) c = Tanh(b)
        d = QuantizeLinear(c, t, z) e = DequantizeLinear(d, t, z) f = Add(b, e)
        g = QuantizeLinear(f, t, z) y = DequantizeLinear(g, u, z)}}""")


@needs_openvino
def test_room_for_a_skipped_rounding_does_not_hide_a_wrong_scale():
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 8, 16, 16), np.float32)}
    right, wrong = _residual_sum(0.05), _residual_sum(0.0525)
    samples = [Sample(feeds, run_stock(right, feeds))]
    process = process_of("openvino")
    assert Trial(ir.from_proto(right), STOCK, samples).run_on("openvino", process).ran_on
    # The runtime is given the defect, as if it were its own.
    load = process.load
    with (
        mock.patch.object(process, "load", lambda *_, **__: load(wrong)),
        pytest.raises(opwright.MismatchError, match="differs on openvino"),
    ):
        Trial(ir.from_proto(right), STOCK, samples).run_on("openvino", process)


@needs_openvino
def test_the_target_is_not_blamed_for_a_fault_of_onnxruntime():
    """onnxruntime's Where turns -0.0 into +0.0, which the reciprocal shows."""
    model = parse("""g (bool[4] m, float[4] x) => (float[4] y) <float zero = {-0.0}>
        {w = Where(m, zero, x) y = Reciprocal(w)}""")
    feeds = {"m": np.array([True, False, True, False]), "x": np.float32([1, 2, 3, 4])}
    result = opwright.rewrite(model, "openvino", inputs=feeds)
    assert result.report.on_targets[0].ran_on
    expected = np.float32([-np.inf, 0.5, -np.inf, 0.25])
    assert_same(process_of("openvino").load(result.to_proto())(feeds), [expected], 1e-6)

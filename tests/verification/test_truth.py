"""What counts as the same result, and what may excuse a difference."""

import numpy as np
import onnx
import pytest

import opwright
from opwright.models import loading
from opwright.verification import noise
from opwright.verification.difference import Tolerance
from opwright.verification.running import STOCK
from tests.support import assert_same, cli, run_stock
from tests.verification.models import F32, model, normal


def test_the_error_is_reported():
    text = "g (float[4] x) => (float[4] y) { s = Sign(x)  y = Mul(s, k) }"
    near, far = (
        opwright.verify(model(text, k=F32(2)), model(text, k=F32(k))) for k in (2 + 2**-16, 2.5)
    )
    assert (near.status, near.largest_error, near.relative_error) == ("verified", 2**-16, 2**-17)
    assert (far.status, far.largest_error, far.relative_error) == ("mismatch", 0.5, 0.25)
    assert "1.5e-05" in near.detail
    assert "0.25" in far.detail


@pytest.mark.parametrize(
    ("kind", "dtype", "factor", "shape"),
    [("float16", np.float16, -1, "B, 100"), ("float", F32, 1.1, "B, 100"), ("float", F32, 1.1, 1)],
)
def test_boxes_do_not_hide_the_scores_beside_them(kind, dtype, factor, shape):
    text = f"""g ({kind}[{shape}, 16] x) => ({kind}[{shape}, 5] y) {{
        b = MatMul(x, W)  s = Sigmoid(b)  box = Mul(s, side)
        c = MatMul(x, V)  p = Sigmoid(c)  y = Concat<axis = -1>(box, p) }}"""
    fixed = {"W": (normal(16, 4) / 400).astype(dtype), "side": dtype(640)}
    models = (model(text, V=(normal(16, 1) * k / 50).astype(dtype), **fixed) for k in (1, factor))
    assert opwright.verify(*models).status == "mismatch"


def test_a_small_error_in_every_step_is_no_rounding():
    steps = " ".join(f"m{i} = Mul(h{i}, k)  h{i + 1} = MatMul(m{i}, Q)" for i in range(24))
    text = f"g (float16[B, 16] h0) => (float16[B, 16] h24) {{ {steps} }}"
    rotation = np.linalg.qr(normal(16, 16))[0].astype(np.float16)
    models = (model(text, k=np.float16(k), Q=rotation) for k in (1, 1.003))
    assert opwright.verify(*models).status == "mismatch"


def test_an_error_that_the_model_magnifies_is_no_rounding():
    text = """g (float[B, 16] x) => (float[B, 16] y) {
        a = MatMul(x, W)  p = Softmax(a)  q = Add(p, eps)  y = Log(q) }"""
    models = (model(text, W=normal(16, 16) * F32(0.7), eps=F32(eps)) for eps in (1e-10, 1e-6))
    assert opwright.verify(*models).status == "mismatch"


def test_a_constant_output_is_compared():
    text = "g (float[B, 4] x) => (float[B, 4] y, float[2] anchors) { y = Relu(x) }"
    models = (model(text, anchors=F32([1, 2]) * F32(k)) for k in (1, 1.4))
    assert opwright.verify(*models).status == "mismatch"


@pytest.mark.parametrize("opset", [7, 17, 23])
def test_each_draw_of_noise_moves_the_last_bits_anew(opset):
    omitting = 'z, "", spread = LayerNormalization(x, x)' if opset >= 17 else "z = Neg(x)"
    text = f"g (float[67] x) => (float[67] y, float[67] z) {{ y = Exp(x)  {omitting} }}"
    run = STOCK.open(noise.with_noise(loading.load(model(text, opset)), Tolerance()))
    x = np.append(normal(64), F32([0, np.inf, -np.inf]))
    first, second = (run({"x": x} | noise.draw(number))[:1] for number in (0, 1))
    assert np.mean(first[0] != second[0]) > 0.7
    assert_same(first, [np.exp(x)], 1e-5)


def quantized_layers(activation, gain=1.0):
    def layer(i):
        return f"""q{i}, s{i}, z{i} = DynamicQuantizeLinear(h{i})
            p{i} = MatMulInteger(q{i}, W, z{i})  f{i} = Cast<to = 1>(p{i})  k{i} = Mul(s{i}, scale)
            a{i} = Mul(f{i}, k{i})  {activation.format(i=i)}  h{i + 1} = Mul(t{i}, gain{i})"""

    return model(
        f"g (float[B, L, 96] h0) => (float[B, L, 96] h8) {{ {' '.join(map(layer, range(8)))} }}",
        W=(normal(96, 96) * 30).astype(np.int8),
        **{"scale": F32(0.005), "two": F32(2), "one": F32(1)},
        **{f"gain{i}": F32(gain if i == 6 else 1) for i in range(8)},
    )


def test_flipped_roundings_pass_and_a_smaller_defect_among_them_does_not():
    by_sigmoid = """d{i} = Mul(a{i}, two)  g{i} = Sigmoid(d{i})  e{i} = Mul(g{i}, two)
        t{i} = Sub(e{i}, one)"""
    original = quantized_layers("t{i} = Tanh(a{i})")
    right = opwright.verify(original, quantized_layers(by_sigmoid))
    assert right, right.detail
    assert "value by value" in right.detail
    assert right.relative_error > 0.002
    wrong = opwright.verify(original, quantized_layers(by_sigmoid, gain=1.002))
    assert (wrong.status, wrong.divergence.value) == ("mismatch", "h7")


@pytest.mark.parametrize(
    ("kind", "code", "dtype"), [("float", 10, np.float16), ("float16", 1, F32)]
)
def test_a_layer_norm_after_a_cast_moves_to_opset_17(kind, code, dtype):
    original = model(
        f"""g ({kind}[B, L, 384] x) => (float[B, L, 384] y) {{
        h = Cast<to = {code}>(x)  u = ReduceMean<axes = [-1]>(h)  d = Sub(h, u)  q = Pow(d, two)
        v = ReduceMean<axes = [-1]>(q)  w = Add(v, eps)  r = Sqrt(w)  n = Div(d, r)
        s = Mul(n, gain)  o = Add(s, bias)  y = Cast<to = 1>(o) }}""",
        11,
        **{"two": dtype(2), "eps": dtype(1e-5)},
        **{"gain": normal(384).astype(dtype), "bias": normal(384, seed=1).astype(dtype)},
    )
    feeds = {"x": normal(2, 3, 384).astype(F32 if kind == "float" else np.float16)}
    result = opwright.rewrite(original, opset=17)
    assert_same(run_stock(result, feeds), run_stock(original, feeds), 1e-2)


def test_a_difference_that_the_reference_shares_is_not_excused():
    head = "g (float[B, 2, L, 8] x, bool[B, 1, L, L] mask) => (float[B, 2, L, 8] y)"
    weights = {"zero": F32(0), "low": np.finfo(F32).min, "scale": F32(8**-0.5)}
    bias = "bias = Where(mask, zero, low)"
    original = model(f"{head} {{ {bias}  y = Attention(x, x, x, bias) }}", 23, **weights)
    averaging = """k = Transpose<perm = [0, 1, 3, 2]>(x)  s = MatMul(x, k)  t = Mul(s, scale)
        u = Add(t, bias)  p = Softmax(u)  y = MatMul(p, x)"""
    other = model(f"{head} {{ {bias}  {averaging} }}", 23, **weights)
    assert opwright.verify(original, other).status == "mismatch"


MENDED = """g (double[B, 8] x) => (double[B, 8] y, double[B, 8] z) {
    y = Softplus(x)  z = Mul(x, k) }"""


def test_a_mended_fault_of_onnxruntime_is_reported_as_a_changed_result():
    result = opwright.rewrite(model(MENDED, k=2.0))
    assert "the result has changed" in result.report.verification.detail
    (warning,) = result.report.warnings
    assert "has changed" in warning
    assert "Softplus overflows" in warning


def test_a_mended_fault_excuses_nothing_else():
    other = opwright.rewrite(model(MENDED, k=2.001)).model
    assert opwright.verify(model(MENDED, k=2.0), other).status == "mismatch"


def test_a_model_that_does_not_load_differs_from_one_that_does():
    head = "g (float[N] x) => (float[N] y)"
    in_bfloat16 = "k = Cast<to = 16>(one)  z = Mul(k, k)  w = Cast<to = 1>(z)  y = Mul(x, w)"
    unloadable = model(f"{head} {{ {in_bfloat16} }}", one=F32(1))
    outcome = opwright.verify(model(f"{head} {{ y = Identity(x) }}"), unloadable)
    assert outcome.status == "mismatch"
    assert "does not load on onnxruntime" in outcome.detail
    assert "does not load on onnxruntime" in opwright.verify(unloadable, unloadable).detail


def test_a_lost_optional_input_is_a_difference():
    text = "g (float[N] x{}) => (float[N] y) {{ y = Mul(x, k) }}"
    outcome = opwright.verify(*(model(text.format(k), k=F32(2)) for k in (", float k", "")))
    assert (outcome.status, outcome.detail[-3:]) == ("mismatch", "'k'")


@pytest.mark.parametrize(("name", "output", "outputs"), [("m", "m", 1), ("m_1", "m", 2)])
def test_run_never_writes_over_its_model(name, output, outputs, tmp_path):
    declared = ", ".join(f"float[4] y{index}" for index in range(outputs))
    path = tmp_path / f"{name}.pb"
    onnx.save(model(f"g (float[4] x) => ({declared}) {{ y0 = Relu(x)  y1 = Neg(x) }}"), path)
    before = path.read_bytes()
    refusal = cli("run", path, "-o", f"{output}.pb", cwd=tmp_path)
    assert refusal.returncode == 2
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]

"""16-bit weights, and float16 models. The oracle is PyTorch in float64."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import opwright
from tests.hosts.releases import RELEASES, run_on
from tests.support import assert_same, kernels_that_ran, op_types, run_stock, run_with_kernels
from tests.verification.models import model, normal

F16, WIDTH, HEADS = np.float16, 128, 4
NUMBERS = {"one": 1, "two": 2, "half": 0.5, "root": 2**0.5, "eps": 1e-4, "scale": 32**-0.5}
WEIGHTS = {
    **{f"w{name}": normal(WIDTH, WIDTH, seed=seed) / 11 for seed, name in enumerate("qkvoguf")},
    **{f"b{name}": normal(WIDTH, seed=seed) for seed, name in enumerate("qkvoguf")},
    **NUMBERS,
}
WEIGHTS = {name: np.asarray(data, F16) for name, data in WEIGHTS.items()}
SHAPES = {"by_head": np.array([0, 0, HEADS, -1]), "joined": np.array([0, 0, WIDTH])}


def half_model(nodes, result="float16"):
    head = f"g (float16[B, L, {WIDTH}] x) => ({result}[B, L, {WIDTH}] y)"
    used = {name: data for name, data in (WEIGHTS | SHAPES).items() if name in nodes}
    return model(f"{head} {{ {nodes} }}", 14, **used)


def affine(name, x):
    return f"{name}0 = MatMul({x}, w{name})  {name} = Add(b{name}, {name}0)"


def heads(name, order):
    split = f"{name}1 = Reshape({name}, by_head)  {name}2 = Transpose<perm = {order}>({name}1)"
    return f"{affine(name, 'x')}  {split}"


def wide(name):
    return torch.from_numpy(WEIGHTS[name]).double()


def by_torch(name, x):
    return x @ wide(f"w{name}") + wide(f"b{name}")


ENCODER = f"""{heads("q", [0, 2, 1, 3])} {heads("k", [0, 2, 3, 1])} {heads("v", [0, 2, 1, 3])}
    s0 = MatMul(q2, k2)  s1 = Mul(s0, scale)  s2 = Softmax(s1)  a0 = MatMul(s2, v2)
    a1 = Transpose<perm = [0, 2, 1, 3]>(a0)  a = Reshape(a1, joined)  {affine("o", "a")}
    h = Add(o, x)  m = ReduceMean<axes = [-1]>(h)  d = Sub(h, m)  p = Pow(d, two)
    r0 = ReduceMean<axes = [-1]>(p)  r1 = Add(r0, eps)  r2 = Sqrt(r1)  n0 = Div(d, r2)
    n1 = Mul(n0, bq)  n = Add(n1, bk)  {affine("u", "n")}
    e0 = Div(u, root)  e1 = Erf(e0)  e2 = Add(e1, one)  e3 = Mul(u, e2)  e = Mul(e3, half)
    {affine("f", "e")}  y = Add(f, n)"""
GATED = """h = MatMul(x, wo)  c = Cast<to = 1>(h)  p = Mul(c, c)  r0 = ReduceMean<axes = [-1]>(p)
    tiny = Constant<value = float {1e-4}>()  r1 = Add(r0, tiny)  r2 = Sqrt(r1)  n0 = Div(c, r2)
    n1 = Cast<to = 10>(n0)  n = Mul(bq, n1)  g = MatMul(n, wg)  s = Sigmoid(g)  a = Mul(g, s)
    u = MatMul(n, wu)  y = Mul(a, u)"""


def encoder_by_torch(x):
    q, k, v = (by_torch(name, x).unflatten(2, (HEADS, -1)).transpose(1, 2) for name in "qkv")
    attended = functional.scaled_dot_product_attention(q, k, v, scale=float(WEIGHTS["scale"]))
    h = by_torch("o", attended.transpose(1, 2).flatten(2)) + x
    n = functional.layer_norm(h, (WIDTH,), wide("bq"), wide("bk"), 1e-4)
    return by_torch("f", functional.gelu(by_torch("u", n))) + n


def gated_by_torch(x):
    n = functional.rms_norm(x @ wide("wo"), (WIDTH,), wide("bq"), 1e-4)
    return functional.silu(n @ wide("wg")) * (n @ wide("wu"))


@pytest.mark.parametrize("precision", [32, 16])
@pytest.mark.parametrize(
    ("nodes", "oracle", "kernels"),
    [
        (ENCODER, encoder_by_torch, [*"LLL", "MaskedAttention", "L", "Norm", *"LL"]),
        (GATED, gated_by_torch, ["L", "Norm", "L"]),
    ],
    ids=["encoder", "gated"],
)
def test_a_float16_layer_is_as_few_kernels_as_a_float32_one(
    nodes, oracle, kernels, precision, tmp_path
):
    original = half_model(nodes)
    result = opwright.rewrite(original, fuse=True, precision=precision)
    feeds = {"x": normal(2, 19, WIDTH).astype(F16)}
    linear = "LinearLayer16" if precision == 16 else "LinearLayer"
    names = {"L": linear, "MaskedAttention": "MaskedAttention" + "16" * (precision == 16)}
    expected = [names.get(name, name) for name in kernels]
    assert kernels_that_ran(result, feeds, tmp_path) == ["Cast", *expected, "Cast"]
    matrices = [each for each in result.to_proto().graph.initializer if len(each.dims) == 2]
    assert {each.data_type for each in matrices} == {onnx.TensorProto.FLOAT16}
    exact = oracle(torch.from_numpy(feeds["x"]).double()).numpy()
    for run in (run_with_kernels, run_stock):
        (y,) = run(result, feeds)
        assert (y.dtype, y.shape) == (F16, exact.shape)
        assert np.linalg.norm(y - exact) < 6e-4 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("steps", "result"),
    [
        ("y = Cast<to = 1>(p)", "float"),
        ("s = Abs(p)  y = Sqrt(s)", "float16"),
        ("r = Reshape(p, joined)  s = Abs(r)  y = Sqrt(s)", "float16"),
        ("y = Div(p, p)", "float16"),
    ],
)
def test_a_product_beyond_the_range_of_float16_stays_finite_where_it_did(steps, result):
    original = half_model(f"p = MatMul(x, wq)  {steps}", result)
    fused = opwright.rewrite(original, fuse=True, verify=False)
    feeds = {"x": (np.sign(normal(2, 3, WIDTH)) * 60_000).astype(F16)}
    expected = run_stock(original, feeds)
    assert np.isfinite(expected[0]).all()
    assert "LinearLayer" in op_types(fused)
    for run in (run_with_kernels, run_stock):
        assert_same(run(fused, feeds), expected, 2e-3)


@pytest.mark.parametrize("dtype", [F16, ml_dtypes.bfloat16])
def test_weights_that_a_float32_model_widens_stay_narrow(dtype):
    weights = normal(150, 201).astype(dtype)
    nodes = "c = Cast<to = 1>(w)  t = Transpose(c)  y = MatMul(x, t)"
    original = model(f"g (float[n, 201] x) => (float[n, 150] y) {{ {nodes} }}", w=weights)
    result = opwright.rewrite(original, fuse=True)
    assert op_types(result) == ["LinearLayer"]
    assert result.to_proto().ByteSize() < 1.05 * original.ByteSize()
    for rows in (3, 70):
        x = normal(rows, 201)
        expected = (x.astype(float) @ weights.astype(float).T).astype(np.float32)
        for run in (run_with_kernels, run_stock):
            assert_same(run(result, {"x": x}), [expected], 1e-4)


def test_a_bfloat16_model_keeps_its_weights_and_its_rounding():
    weights = normal(150, 201).astype(ml_dtypes.bfloat16)
    nodes = "h = Cast<to = 16>(x)  p = MatMul(h, w)  y = Cast<to = 1>(p)"
    original = model(f"g (float[n, 150] x) => (float[n, 201] y) {{ {nodes} }}", w=weights)
    result = opwright.rewrite(original, fuse=True)
    assert "LinearLayer" in op_types(result)
    assert result.to_proto().ByteSize() < 1.05 * original.ByteSize()
    x = normal(5, 150)
    exact = torch.from_numpy(x).bfloat16().double() @ torch.from_numpy(weights.astype(float))
    (y,) = run_with_kernels(result, {"x": x})
    assert_same([y], [exact.bfloat16().float().numpy()], 2**-7)
    assert (y.astype(ml_dtypes.bfloat16).astype(np.float32) == y).all()


def test_an_activation_that_the_model_takes_in_float32_fuses_too():
    nodes = "p = MatMul(x, wq)  c = Cast<to = 1>(p)  r = Relu(c)  y = Cast<to = 10>(r)"
    result = opwright.rewrite(half_model(nodes), fuse=True)
    assert op_types(result) == ["Cast", "LinearLayer", "Cast"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_float16_norm_runs_on_the_oldest_onnxruntime():
    nodes = """h = Abs(x)  m = ReduceMean<axes = [-1]>(h)  d = Sub(h, m)  p = Pow(d, two)
        r0 = ReduceMean<axes = [-1]>(p)  r1 = Add(r0, eps)  r2 = Sqrt(r1)  n0 = Div(d, r2)
        n1 = Mul(n0, bq)  n = Add(n1, bk)  y = MatMul(n, wu)"""
    original, feeds = half_model(nodes), {"x": normal(2, 5, WIDTH).astype(F16)}
    original.ir_version = 8
    fused = opwright.rewrite(original, fuse=True, verify=False).to_proto()
    assert "Norm" in op_types(fused)
    (outcome,) = run_on(RELEASES[0], [(fused, feeds)])
    assert not isinstance(outcome, str), outcome
    assert_same(outcome, run_stock(original, feeds), 4e-3)

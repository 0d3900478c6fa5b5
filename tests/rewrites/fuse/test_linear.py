"""Products with constant weights. The oracle is float64 NumPy."""

import numpy as np
import onnx
import pytest
import torch

import opwright
from opwright.graph.sample_models import sample_model
from opwright.ops.builtin.linear.definition import LINEAR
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
        ("i = Identity(wt)  u = Transpose(i)  y = MatMul(x, u)", [], 0),
        ("u = Transpose<perm = [1, 0]>(w)  y = Gemm<transB = 1>(x, u, b)", ["b"], 0),
        ("p = MatMul(x, w)  y = Add(p, row)", ["row"], 1),
    ],
)
def test_products_and_their_addends(body, addends, adds_left):
    result = opwright.rewrite(model_of(body), fuse=True)
    assert (op_types(result).count("Linear"), op_types(result).count("Add")) == (1, adds_left)
    proto = result.to_proto()
    for rows in (*range(10), 1031):
        feeds = feeds_of(rows)
        expected = feeds["x"].astype(float) @ WEIGHTS + sum(
            feeds.get(name, BIAS) for name in addends
        )
        for run in (run_with_kernels, run_stock):
            assert_same(run(proto, feeds)[:1], [expected.astype(np.float32)], 1e-5)


def test_weights_in_a_data_file_stay_there_as_they_are(tmp_path):
    model, path = model_of("y = MatMul(x, w)"), tmp_path / "model.onnx"
    feeds = feeds_of(3)
    expected = run_stock(model, feeds)
    onnx.save(model, path, save_as_external_data=True, location="weights")
    opwright.rewrite(path, fuse=True).save(path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.onnx", "weights"]
    assert "Reshape" not in op_types(path)
    assert_same(opwright.InferenceSession(path).run(None, feeds), expected, 1e-5)


def test_a_model_with_no_attention_gets_linear_too():
    without_attention = model_of("y = MatMul(x, w)", "attended = Neg(t)")
    assert "Linear" in op_types(opwright.rewrite(without_attention, fuse=True))


def test_other_products_are_left_alone():
    scaled = model_of("y = Gemm<alpha = 2.0>(x, w, b)")
    foldable = model_of("u = Relu(wt)  c = MatMul(u, w)  y = MatMul(r, c)")
    for model in (scaled, foldable):
        assert "Linear" not in op_types(opwright.rewrite(model, fuse=True, verify=False))


NUMBERS = "  ".join(
    f"{name} = Constant<value = float {{{number}}}>()"
    for name, number in {
        "half": 0.5,
        "one": 1,
        "three": 3,
        "root": 2**0.5,
        "slope": (2 / np.pi) ** 0.5,
        "cubic": 0.044715,
        "rough": 1.414,
    }.items()
)
ERF = "e = Erf(d)  s = Add(e, one)  m = Mul(p, s)  a = Mul(m, half)"
TANH = "t1 = Tanh(i)  s = Add(one, t1)  h = Mul(half, p)  a = Mul(h, s)"


def feeds_of(rows):
    shapes = {"x": (rows, 301), "r": (rows, 288), "row": (1, 288), "t": (3, 4)}
    return {name: RANDOM.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize("opset", [14, 20])
@pytest.mark.parametrize(
    ("steps", "activation"),
    [
        ("a = Relu(p)", b"relu"),
        ("s = Sigmoid(p)  a = Mul(s, p)", b"silu"),
        (f"d = Div(p, root)  {ERF}", b"gelu"),
        (
            f"c = Pow(p, three)  k = Mul(c, cubic)  n = Add(p, k)  i = Mul(n, slope)  {TANH}",
            b"gelu_tanh",
        ),
        (
            "k = Mul(cubic, p)  q = Mul(k, p)  n = Add(one, q)  l = Mul(p, slope)  "
            f"i = Mul(l, n)  {TANH}",
            b"gelu_tanh",
        ),
        (f"d = Div(p, rough)  {ERF}", None),
        (f"d = Mul(p, root)  {ERF}", None),
        ("s = Sigmoid(p)  a = Mul(s, r)", None),
        ("s = Sigmoid(p)  m = Mul(s, p)  a = Add(m, s)", None),
    ],
)
def test_activations_by_meaning(steps, activation, opset):
    model = model_of(f"{NUMBERS}  p = Gemm(x, w, b)  {steps}  y = Add(a, r)")
    model.opset_import[0].version = opset
    proto = opwright.rewrite(model, fuse=True, verify=False).to_proto()
    (linear,) = (node for node in proto.graph.node if node.op_type == "Linear__1")
    assert [each.s for each in linear.attribute] == [activation] * bool(activation)
    assert (len(linear.input) == 4) == bool(activation)
    feeds = feeds_of(21)
    feeds["x"][:4, 0] = np.nan, 300, -1e6, 1e12
    for run in (run_with_kernels, run_stock):
        assert_same(run(proto, feeds), run_stock(model, feeds), 1e-5)


@pytest.mark.parametrize(
    ("activation", "oracle"),
    [
        ("relu", torch.relu),
        ("silu", torch.nn.functional.silu),
        ("gelu", torch.nn.functional.gelu),
        ("gelu_tanh", lambda x: torch.nn.functional.gelu(x, approximate="tanh")),
    ],
)
def test_an_activation_is_as_exact_as_float32(activation, oracle):
    x = np.r_[np.linspace(-20, 20, 40_001), -1e30, 1e30, np.nan].astype(np.float32)[:, None]
    sample = opwright.Sample(x, np.ones((1, 1, 32), np.float32), activation=activation)
    (result,) = run_with_kernels(*sample_model(LINEAR, sample))
    expected = oracle(torch.from_numpy(x).double()).float().numpy().repeat(32, 1)
    assert_same([result], [expected], 4e-7)


@pytest.mark.parametrize(("widths", "linears"), [([128, 96, 64], 3), ([100, 124, 64], 1)])
def test_a_flattened_batch_and_a_split_result(widths, linears):
    model = parse(f"""g (float[n, m, 301] x, float[3, 4] t)
        => (float[n, m, ?] q, float[n, m, ?] k, float[n, m, ?] v, float[3, 4] attended)
        <int64[2] flat = {{-1, 301}}, int64[1] last = {{288}}>
        {{ {ATTENTION}  rows = Reshape(x, flat)  p = Gemm(rows, w, b)  leading = Shape<end = 2>(x)
           shape = Concat<axis = 0>(leading, last)  whole = Reshape(p, shape)
           q, k, v = Split<axis = 2>(whole, sizes) }}""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (WEIGHTS, BIAS), "wb"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(widths), "sizes"))
    result = opwright.rewrite(model, fuse=True)
    assert op_types(result).count("Linear") == linears
    assert "Shape" not in op_types(result)
    x = RANDOM.standard_normal((2, 5, 301), np.float32)
    whole = (x.astype(float) @ WEIGHTS + BIAS).astype(np.float32)
    for run in (run_with_kernels, run_stock):
        pieces = run(result, {"x": x, "t": x[0, :3, :4].copy()})[:3]
        assert_same(pieces, np.split(whole, np.cumsum(widths)[:-1], 2), 1e-5)


def test_an_activation_that_is_nearly_always_off_is_verified():
    def model(shift):
        number = f"shift = Constant<value = float {{{shift}}}>()"
        steps = f"low = Sub(b, shift)  p = Gemm(x, w, low)  d = Div(p, root)  {ERF}"
        return model_of(f"{NUMBERS}  {number}  {steps}  y = Identity(a)")

    result = opwright.rewrite(model(5), fuse=True, shapes={"m": 200})
    assert "Erf" not in op_types(result)
    assert "value by value" in result.report.verification.detail
    assert opwright.verify(model(5.001), result.model, shapes={"m": 200}).status == "mismatch"

"""Products with constant weights. The oracle is float64 NumPy."""

import numpy as np
import onnx
import pytest
import torch

import opwright
from opwright.graph.sample_models import sample_model
from opwright.ops.builtin.linear.definition import LINEAR
from opwright.ops.builtin.linear_layer.definition import LINEAR_LAYER
from tests.support import (
    assert_same,
    kernels_that_ran,
    op_types,
    parse,
    run_stock,
    run_with_kernels,
)
from tests.verification.models import model as with_weights
from tests.verification.models import normal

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
    assert (op_types(result).count("LinearLayer"), op_types(result).count("Add")) == (1, adds_left)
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
    assert "LinearLayer" in op_types(opwright.rewrite(without_attention, fuse=True))


def test_other_products_are_left_alone():
    scaled = model_of("y = Gemm<alpha = 2.0>(x, w, b)")
    foldable = model_of("u = Relu(wt)  c = MatMul(u, w)  y = MatMul(r, c)")
    for model in (scaled, foldable):
        assert "LinearLayer" not in op_types(opwright.rewrite(model, fuse=True, verify=False))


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
    (linear,) = (node for node in proto.graph.node if node.op_type == "LinearLayer__1")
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
    sample = opwright.Sample(x, np.ones((1, 32), np.float32), activation=activation)
    (result,) = run_with_kernels(*sample_model(LINEAR_LAYER, sample))
    expected = oracle(torch.from_numpy(x).double()).float().numpy().repeat(32, 1)
    assert_same([result], [expected], 4e-7)


@pytest.mark.parametrize(
    ("widths", "linears"), [([128, 96, 64], 3), ([100, 124, 64], 3), ([8, 216, 64], 1)]
)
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
    assert op_types(result).count("LinearLayer") == linears
    assert "Shape" not in op_types(result)
    x = RANDOM.standard_normal((2, 5, 301), np.float32)
    whole = (x.astype(float) @ WEIGHTS + BIAS).astype(np.float32)
    for run in (run_with_kernels, run_stock):
        pieces = run(result, {"x": x, "t": x[0, :3, :4].copy()})[:3]
        assert_same(pieces, np.split(whole, np.cumsum(widths)[:-1], 2), 1e-5)


def test_an_activation_that_is_nearly_always_off_is_verified():
    def shifted(shift):
        number = f"shift = Constant<value = float {{{shift}}}>()"
        steps = f"low = Sub(b, shift)  p = Gemm(x, w, low)  d = Div(p, root)  {ERF}"
        return model_of(f"{NUMBERS}  {number}  {steps}  y = Identity(a)")

    result = opwright.rewrite(shifted(5), fuse=True, shapes={"m": 200})
    assert "Erf" not in op_types(result)
    assert "value by value" in result.report.verification.detail
    assert opwright.verify(shifted(5.001), result.model, shapes={"m": 200}).status == "mismatch"


def test_a_product_that_stays_says_why():
    result = opwright.rewrite(model_of("y = Gemm<alpha = 2.0>(x, w, b)"), fuse=True, verify=False)
    assert any("alpha" in each.reason for each in result.report.declined)


@pytest.mark.parametrize(("depth", "columns"), [(33, 5003), (600, 33), (129, 131), (1100, 95)])
def test_any_width_at_any_number_of_rows(depth, columns):
    weights, bias = normal(columns, depth) / 16, normal(columns)
    text = f"g (float[n, {depth}] x) => (float[n, ?] y) {{ y = Gemm<transB = 1>(x, w, b) }}"
    result = opwright.rewrite(with_weights(text, w=weights, b=bias), fuse=True, verify=False)
    assert op_types(result) == ["LinearLayer"]
    session = opwright.InferenceSession(result.to_proto().SerializeToString())
    for rows in (1, 7, 48, 49, 65, 521):
        x = normal(rows, depth)
        expected = (x.astype(float) @ weights.T + bias).astype(np.float32)
        assert_same(session.run(None, {"x": x}), [expected], 2e-5)


def test_small_and_narrow_products_are_left_to_the_runtime():
    for depth, columns in ((100, 100), (20_000, 2)):
        text = f"g (float[n, {depth}] x) => (float[n, ?] y) {{ y = MatMul(x, w) }}"
        original = with_weights(text, w=normal(depth, columns))
        assert op_types(opwright.rewrite(original, fuse=True, verify=False)) == ["MatMul"]


SQUARE = normal(160, 160) / 16


@pytest.mark.parametrize("precision", [32, 16])
def test_inside_if_and_loop(precision, tmp_path):
    original = with_weights(
        """g (float[n, 160] x, bool first) => (float[n, 160] y) <int64 turns = {3}> {
            chosen = If(first) <
                then_branch = a () => (float[n, 160] p) { p = Gemm(x, w, b) },
                else_branch = c () => (float[n, 160] q) { q = Gemm<transB = 1>(x, w, b) }>
            outside = Gemm(x, w, b)
            y = Loop(turns, "", chosen) <body = turn (int64 i, bool go, float[n, 160] h)
                => (bool again, float[n, 160] next) {
                again = Identity(go)  m = Gemm(h, w, b)  r = Relu(m)  o = Relu(outside)
                next = Max(r, o) }> }""",
        w=SQUARE,
        b=BIAS[:160],
    )
    result = opwright.rewrite(original, fuse=True, precision=precision)
    x = normal(20, 160)
    for first in (True, False):
        feeds = {"x": x, "first": np.array(first)}
        h = x.astype(float) @ (SQUARE if first else SQUARE.T) + BIAS[:160]
        for _ in range(3):
            h = np.maximum(h @ SQUARE, x @ SQUARE) + BIAS[:160]
            h = np.maximum(h, 0)
        assert_same(run_stock(result, feeds), [h.astype(np.float32)], 1e-5)
        tolerance = 1e-5 if precision == 32 else 2e-3
        assert_same(run_with_kernels(result, feeds), [h.astype(np.float32)], tolerance)
        ran = kernels_that_ran(result, feeds, tmp_path)
        # The product that is outside the loop is still computed once.
        assert sum(name.startswith("LinearLayer") for name in ran) == 1 + 1 + 3
        assert not {"Gemm", "MatMul", "Transpose"} & set(ran)


@pytest.mark.parametrize("precision", [32, 16])
@pytest.mark.parametrize(
    ("gate", "oracle"),
    [
        ("s = Sigmoid(p)  a = Mul(p, s)", torch.nn.functional.silu),
        ("a = Gelu(p)", torch.nn.functional.gelu),
    ],
)
def test_a_gated_mlp_is_one_kernel(gate, oracle, precision):
    text = f"""g (float[n, 301] x) => (float[n, 288] y)
        {{ u = MatMul(x, up)  p = MatMul(x, w)  {gate}  y = Mul(u, a) }}"""
    up = normal(301, 288) * 4
    result = opwright.rewrite(
        with_weights(text, 20, w=WEIGHTS, up=up), fuse=True, precision=precision
    )
    assert op_types(result) == ["LinearLayer16" if precision == 16 else "LinearLayer"]
    x = normal(70, 301, seed=3)
    expected = oracle(torch.from_numpy(x.astype(float) @ WEIGHTS)).numpy() * (x.astype(float) @ up)
    for run, bound in ((run_stock, 1e-6), (run_with_kernels, 4e-4 if precision == 16 else 1e-6)):
        (y,) = run(result, {"x": x})
        assert (y.dtype, y.shape) == (np.float32, expected.shape)
        assert np.linalg.norm(y - expected) < bound * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w)  y = Mul(p, p)",
        "p = MatMul(x, w)  n = Neg(x)  u = MatMul(n, w)  y = Mul(p, u)",
        "p = MatMul(x, w)  u = MatMul(x, w)  a = Relu(p)  c = Relu(u)  y = Mul(a, c)",
    ],
)
def test_other_products_of_products_are_no_gate(body):
    assert "Mul" in op_types(opwright.rewrite(model_of(body), fuse=True, verify=False))


@pytest.mark.parametrize("precision", [32, 16])
def test_a_stored_linear_is_given_plain_weights(precision):
    panels = np.ascontiguousarray(WEIGHTS.reshape(301, 9, 32).swapaxes(0, 1))
    x = normal(20, 301)
    sample = opwright.Sample(x, panels, BIAS)
    stored, feeds = sample_model(LINEAR, sample, constants=["panels", "bias"])
    result = opwright.rewrite(stored, fuse=True, precision=precision, verify=False)
    assert op_types(result) == ["LinearLayer16" if precision == 16 else "LinearLayer"]
    expected = (x.astype(float) @ WEIGHTS + BIAS).astype(np.float32)
    assert_same(run_stock(result, feeds), [expected], 1e-5)


def test_the_kernel_gives_the_bias_for_a_depth_of_zero():
    sample = opwright.Sample(normal(9, 0), normal(0, 288), BIAS)
    assert_same(run_with_kernels(*sample_model(LINEAR_LAYER, sample)), [np.tile(BIAS, (9, 1))])

"""Attention as exporters spell it. The oracle is the original model on stock onnxruntime."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import opwright
from tests.support import CASES, assert_same, op_types, parse, run_stock, run_with_kernels

CONSTANTS = """float half = {0.5}, float[1] two = {2}, float zero = {0}, float one = {1},
    float ninf = {-inf}, float lowest = {-3.4028235e38}, float big = {-10000}"""
KEYS = "kt = Transpose<perm = [0, 1, 3, 2]>(k)"
SCORES = f"{KEYS}  s = MatMul(q, kt)"
END = "p = Softmax<axis = -1>(l)  y = MatMul(p, v)"
SPELLINGS = {
    "no mask": f"{KEYS}  l = MatMul(q, kt)  {END}",
    "scaled query": f"{KEYS}  a = Mul(half, q)  s = MatMul(a, kt)  l = Where(m, ninf, s) {END}",
    "scaled key": f"{KEYS}  a = Div(kt, two)  s = MatMul(q, a)  l = Where(m, s, big)  {END}",
    "scale given at run time": f"{SCORES}  a = Mul(s, f)  l = Where(m, f, a)  {END}",
    "scale after the fill": f"{SCORES}  a = Where(m, big, s)  l = Div(a, two)  {END}",
    "negated mask": f"{SCORES}  n = Not(m)  l = Where(n, lowest, s)  {END}",
    "additive -inf": f"{SCORES}  o = Where(m, zero, ninf)  l = Add(o, s)  {END}",
    "additive lowest": f"{SCORES}  o = Where(m, lowest, zero)  l = Add(s, o)  {END}",
    "additive -10000": f"{SCORES} c = Cast<to = 1>(m)  o = Mul(c, big)  l = Add(s, o)  {END}",
    "subtracted": f"{SCORES}  l = Sub(s, bias)  {END}",
    "masked bias": f"{SCORES}  o = Where(m, bias, lowest)  l = Add(s, o)  {END}",
    "bias, then fill": f"{SCORES}  a = Add(s, bias)  l = Where(m, big, a)  {END}",
    "fill, then bias": f"{SCORES}  a = Where(m, lowest, s)  l = Add(a, bias)  {END}",
    "two biases": f"{SCORES}  a = Add(s, bias)  o = Where(m, ninf, zero)  l = Add(a, o)  {END}",
    "two fills": f"""{SCORES}  a = Where(m, ninf, s)  n = Greater(bias, one)
        l = Where(n, ninf, a)  {END}""",
    "NaN guard": f"""{SCORES}  l = Where(m, ninf, s)  p = Softmax<axis = 3>(l)  n = IsNaN(p)
        z = Where(n, zero, p)  d = Dropout(z)  y = MatMul(d, v)""",
    "mask expanded to the scores": f"""{SCORES}  a = Mul(s, half)  shape = Shape(a)
        e = Expand(m, shape)  l = Where(e, ninf, a)  {END}""",
}


def attention_model(body, outputs="float[b, 3, n, 8] y", dtype="float"):
    return parse(f"""g ({dtype}[b, 3, n, 8] q, {dtype}[b, 3, t, 8] k, {dtype}[b, 3, t, 8] v,
        bool[b, 1, n, t] m, float[3, n, t] bias, float f) => ({outputs})
        <{CONSTANTS}> {{{body}}}""")


def attention_feeds(rows, dtype=np.float32):
    random = np.random.default_rng(0)
    feeds = {
        name: (random.integers(-16, 17, (2, 3, count, 8)) / 8).astype(dtype)
        for name, count in (("q", rows), ("k", 45), ("v", 45))
    }
    mask = random.random((2, 1, rows, 45)) < 0.5
    mask[0, 0, 0], mask[0, 0, 1] = True, False  # a wholly masked row in either polarity
    bias = (random.integers(-16, 17, (3, rows, 45)) / 8).astype(np.float32)
    return feeds | {"m": mask, "bias": bias, "f": np.array(-0.25, np.float32)}


def assert_unchanged(model, result, feeds, tolerance=1e-5):
    expected = run_stock(model, feeds)
    assert_same(run_with_kernels(result, feeds), expected, tolerance)
    assert_same(run_stock(result, feeds), expected, tolerance)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling):
    model = attention_model(SPELLINGS[spelling])
    result = opwright.rewrite(model, fuse=True, verify=False)
    assert op_types(result).count("MaskedAttention") == 1
    assert not {"MatMul", "Softmax", "MaskedSoftmax", "Transpose"} & set(op_types(result))
    for rows in (3, 40):
        assert_unchanged(model, result, attention_feeds(rows))


def test_float16_with_a_softmax_in_float32():
    body = f"""{SCORES}  w = Cast<to = 1>(s)  l = Where(m, lowest, w)  p = Softmax(l)
        h = Cast<to = 10>(p)  y = MatMul(h, v)"""
    model = attention_model(body, "float16[b, 3, n, 8] y", "float16")
    result = opwright.rewrite(model, fuse=True)
    assert op_types(result) == ["MaskedAttention"]
    assert_unchanged(model, result, attention_feeds(40, np.float16), 4e-3)


def test_a_fill_is_not_merged_with_an_additive_mask_of_the_same_value():
    body = f"""{SCORES}  n = Not(m)  low = Cast<to = 10>(big)  a = Where(n, low, s)
        w = Cast<to = 1>(a)  o = Where(m, big, zero)  l = Add(w, o)  p = Softmax(l)
        h = Cast<to = 10>(p)  y = MatMul(h, v)"""
    model = attention_model(body, "float16[b, 3, n, 8] y", "float16")
    result = opwright.rewrite(model, fuse=True, verify=False)
    assert_unchanged(model, result, attention_feeds(9, np.float16), 4e-3)


@pytest.mark.parametrize(
    ("body", "outputs", "reason"),
    [
        (f"{SCORES}  l = Where(m, big, s)  {END}", "p", "gives the weights as an output"),
        (
            f"{SCORES}  l = Where(m, big, s)  {END}  r = Neg(s)",
            "r",
            "read the scores",
        ),
        (
            f"{SCORES}  a = Tanh(s)  l = Where(m, big, a)  {END}",
            "kt",
            "the scores come from the Tanh",
        ),
    ],
)
def test_what_else_is_read_stays_and_the_report_says_why(body, outputs, reason):
    model = attention_model(body, f"float[b, 3, n, 8] y, float[?, ?, ?, ?] {outputs}")
    result = opwright.rewrite(model, fuse=True, verify=False)
    assert "MaskedSoftmax" in op_types(result)
    assert any(reason in declined.reason for declined in result.report.declined)
    assert_unchanged(model, result, attention_feeds(9))


def test_a_softmax_over_another_axis_is_left_alone():
    body = f"{SCORES}  l = Mul(s, half)  p = Softmax<axis = 2>(l)  y = MatMul(p, v)"
    result = opwright.rewrite(attention_model(body), fuse=True, verify=False)
    assert result.report.changes == []
    assert "not over the last axis" in result.report.declined[0].reason


@pytest.mark.parametrize(
    "case", sorted(CASES.glob("exports/*attention*")), ids=lambda case: case.name
)
def test_the_exported_cases_fuse(case):
    result = opwright.rewrite(case / "model.onnx", fuse=True, verify=False)
    assert op_types(result).count("MaskedAttention") == 1


class Grouped(torch.nn.Module):
    def forward(self, x, mask):
        batch, tokens, _ = x.shape
        query, key, value = (
            part.reshape(batch, tokens, -1, 4).transpose(1, 2) for part in x.split([16, 8, 8], -1)
        )
        key, value = (
            each[:, :, None].expand(batch, 2, 2, tokens, 4).reshape(batch, 4, tokens, 4)
            for each in (key, value)
        )
        heads = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, mask[:, None, None]
        )
        return heads.transpose(1, 2).reshape(batch, tokens, 16)


class FoldedHeads(torch.nn.Module):
    def forward(self, x, mask):
        batch, tokens, _ = x.shape
        heads = x.view(batch, tokens, 4, 8).transpose(1, 2).reshape(batch * 4, tokens, 8)
        scores = torch.bmm(heads * 0.3, heads.transpose(1, 2)).view(batch, 4, tokens, tokens)
        scores = scores + (1 - mask[:, None, None].float()) * -1e9
        return torch.bmm(scores.view(batch * 4, tokens, tokens).softmax(-1), heads)


class FoldedBias(torch.nn.Module):
    """A bias for each folded head, as ALiBi adds, and a softmax on either side of the fold."""

    softmax_first = False

    def forward(self, x, mask):
        batch, tokens, _ = x.shape
        heads = x.view(batch, tokens, 4, 8).transpose(1, 2).reshape(batch * 4, tokens, 8)
        slopes = heads.mean(-1).view(batch * 4, 1, tokens)
        scores = torch.baddbmm(slopes, heads, heads.transpose(1, 2), alpha=0.3)
        scores = scores.view(batch, 4, tokens, -1) + torch.where(mask[:, None, None], 0, -1e9)
        if self.softmax_first:
            return torch.bmm(scores.softmax(-1).view(batch * 4, tokens, -1), heads)
        return torch.bmm(scores.view(batch * 4, tokens, -1).softmax(-1), heads)


class FoldedWeights(FoldedBias):
    softmax_first = True


class TorchLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, x, mask):
        return self.attention(x, x, x, key_padding_mask=~mask)[0]


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("module", [Grouped, FoldedHeads, FoldedBias, FoldedWeights, TorchLayer])
def test_modules_from_both_exporters(module, dynamo, tmp_path):
    torch.manual_seed(0)
    layer, path = module().eval(), tmp_path / "model.onnx"
    example = (torch.randn(3, 13, 32), torch.arange(13) < torch.tensor([[13], [5], [9]]))
    axes = {name: {0: "batch", 1: "tokens"} for name in ("x", "mask")}
    options = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(layer, example, path, input_names=list(axes), dynamo=dynamo, **options)
    result = opwright.rewrite(path, fuse=True, verify=False)
    assert op_types(result).count("MaskedAttention") == 1
    if module is Grouped:
        assert not {"Transpose", "Expand"} & set(op_types(result))
    feeds = {"x": example[0].numpy(), "mask": example[1].numpy()}
    expected = [layer(*example).detach().numpy()]
    assert_same(run_with_kernels(result, feeds), expected, 1e-5)


@pytest.mark.parametrize(
    ("inputs", "attributes"),
    [
        ("", ""),
        ("", "<is_causal = 1, scale = 0.5>"),
        (", m", ""),
        (", m", "<is_causal = 1>"),
        (", bias", ""),
    ],
)
def test_the_standard_op(inputs, attributes):
    model = attention_model(f"y = Attention{attributes}(q, k, v{inputs})")
    model.opset_import[0].version = 23
    result = opwright.rewrite(model, fuse=True)
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert "MaskedAttention" in op_types(result)
    feeds = attention_feeds(40)
    for run in (run_with_kernels, run_stock):
        assert_same(run(result, feeds), ReferenceEvaluator(model).run(None, feeds), 1e-5)


@pytest.mark.parametrize("mask", ["m", "bias"])
def test_atens_op(mask):
    model = attention_model(f"y = org.pytorch.aten.scaled_dot_product_attention(q, k, v, {mask})")
    model.opset_import.add(domain="org.pytorch.aten", version=1)
    result = opwright.rewrite(model, fuse=True, verify=False)
    assert op_types(result).count("MaskedAttention") == 1
    feeds = attention_feeds(40)
    tensors = [torch.from_numpy(feeds[name]) for name in ("q", "k", "v", mask)]
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors).numpy()
    for run in (run_with_kernels, run_stock):
        assert_same(run(result, feeds), [expected], 1e-5)


@pytest.mark.parametrize("outputs", ["y", "y, flat"])
def test_weights_that_are_reshaped_and_back(outputs):
    original = attention_model(
        f"""{SCORES}  p = Softmax<axis = -1>(s)  rows = Constant<value_ints = [0, -1]>()
        flat = Reshape(p, rows)  keys = Shape<start = 2, end = 3>(k)
        leading = Shape<end = 3>(q)  whole = Concat<axis = 0>(leading, keys)
        w = Reshape(flat, whole)  y = MatMul(w, v)""",
        outputs,
    )
    result, feeds = opwright.rewrite(original, fuse=True, verify=False), attention_feeds(5)
    reasons = [each.reason for each in result.report.declined]
    assert reasons == ["the graph gives 'flat' as an output"] * ("flat" in outputs)
    assert ("MaskedAttention" in op_types(result)) == (outputs == "y")
    assert_same(run_with_kernels(result, feeds), run_stock(original, feeds), 1e-5)


def test_a_query_that_is_scaled_before_its_heads_are_split():
    original = parse(f"""g (float[b, n, 24] x, float[b, 3, t, 8] k, float[b, 3, t, 8] v) => (y)
        <{CONSTANTS}, int64[4] split = {{0, 0, 3, 8}}> {{ a = Mul(x, half)  h = Reshape(a, split)
        q = Transpose<perm = [0, 2, 1, 3]>(h)  {KEYS}  l = MatMul(q, kt)  {END} }}""")
    result, given = opwright.rewrite(original, fuse=True, verify=False), attention_feeds(5)
    assert op_types(result) == ["MaskedAttention"]
    feeds = {"x": given["q"].reshape(-1, 5, 24), "k": given["k"], "v": given["v"]}
    assert_same(run_with_kernels(result, feeds), run_stock(original, feeds), 1e-5)


@pytest.mark.parametrize(("start", "is_dropped"), [(0, True), (-1, False)])
def test_a_mask_that_hides_nothing_is_dropped(start, is_dropped):
    original = attention_model(f"""{SCORES}  sizes = Shape(k)  axis = Constant<value_int = 2>()
        keys = Gather(sizes, axis)  start = Constant<value_int = {start}>()  stop = Add(keys, start)
        step = Constant<value_int = 1>()  places = Range(start, stop, step)
        none = Constant<value_int = 0>()  seen = GreaterOrEqual(places, none)
        l = Where(seen, s, lowest)  {END}""")
    result = opwright.rewrite(original, fuse=True, verify=False)
    assert ("Range" not in op_types(result)) == is_dropped
    feeds = attention_feeds(5)
    assert_same(run_with_kernels(result, feeds), run_stock(original, feeds), 1e-5)

import ml_dtypes
import numpy as np
import pytest

import opwright
from tests.rewrites.targets.described import npu
from tests.support import assert_same, from_torch, op_types, parse, run_stock, to_torch

BFLOAT16 = ml_dtypes.bfloat16


def rules_of(result):
    return {change.rule for change in result.report.changes}


def test_bfloat16_is_rounded_after_every_node_as_torch_does():
    model = parse(
        "g (bfloat16[N] a, bfloat16[N] b) => (bfloat16[N] y)"
        "{p = Mul(a, b) s = Add(p, a) y = Sub(s, p)}"
    )
    a, b = np.random.default_rng(0).normal(0, 30, (2, 999)).astype(BFLOAT16)
    left, right = to_torch(a), to_torch(b)
    expected = from_torch(left * right + left - left * right)
    assert (expected != a).any()  # which is what a single rounding would give
    assert_same(run_stock(opwright.rewrite(model), {"a": a, "b": b}), [expected])


def test_an_op_with_a_body_is_widened_whole():
    model = parse("g (bfloat16[2,8] x) => (bfloat16[2,8] y) {y = Softmax(x)}")
    assert op_types(opwright.rewrite(model)) == ["Cast", "Softmax", "Cast"]


def test_a_type_that_an_attribute_chooses_is_widened():
    model = parse(
        "g (int64[1] n) => (bfloat16[N,N] y) {s = Concat<axis=0>(n, n) "
        "z = ConstantOfShape(s) y = EyeLike<dtype=16>(z)}",
        opset=22,
    )
    assert_same(
        run_stock(opwright.rewrite(model), {"n": np.array([3])}), [np.eye(3, dtype=BFLOAT16)]
    )


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8", "uint16", "uint32"])
@pytest.mark.parametrize(
    ("op", "oracle"),
    [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply), ("Max", np.maximum)],
)
def test_integers_keep_their_ends_and_wrap(tmp_path, dtype, op, oracle):
    model = parse(f"g ({dtype}[4,1] a, {dtype}[4] b) => ({dtype}[4,4] y) {{y = {op}(a, b)}}")
    b = np.array([np.iinfo(dtype).min, 1, 100, np.iinfo(dtype).max], dtype)
    result = opwright.rewrite(model, npu(tmp_path, **{op: '["int64"]'}), verify=False)
    assert rules_of(result) == {"widen-integers"}
    assert_same(run_stock(result, {"a": b[:, None], "b": b}), [oracle(b[:, None], b)])


def test_uint64_is_moved_bit_for_bit():
    model = parse("g (bool[2] c, uint64[2] a, uint64[2] b) => (uint64[2] y) {y = Where(c, a, b)}")
    a, c = np.array([2**64 - 1, 2**63 + 1], np.uint64), np.array([True, False])
    assert_same(run_stock(opwright.rewrite(model), {"c": c, "a": a, "b": a - 1}), [a - ~c])


@pytest.mark.parametrize(("op", "expected"), [("ReduceMax", -32768), ("ReduceMin", 32767)])
def test_the_extreme_of_nothing_is_that_of_the_narrow_type(tmp_path, op, expected):
    model = parse(f"g (int8[N] x) => (int8[1] y) {{y = {op}(x)}}")
    result = opwright.rewrite(model, npu(tmp_path, **{op: '["int32"]'}), verify=False)
    assert_same(run_stock(result, {"x": np.zeros(0, np.int8)}), [np.int8([expected >> 8])])


@pytest.mark.parametrize(
    ("graph", "entries"),
    [
        ("g (double[4] x) => (double[4] y) {y = Exp(x)}", {"Exp": '["float32"]'}),
        ("g (int64[4] x) => (int64[4] y) {y = Add(x, x)}", {"Add": '["int32", "float32"]'}),
    ],
)
def test_narrowing_is_refused_unless_asked_for(tmp_path, graph, entries):
    model, target = parse(graph), npu(tmp_path, **entries)
    with pytest.raises(opwright.IllegalModelError, match="--allow-narrowing"):
        opwright.rewrite(model, target)
    result = opwright.rewrite(model, target, allow_narrowing=True)
    assert rules_of(result) == {"narrow-types"}
    assert result.report.verification


def test_a_constant_that_does_not_fit_is_not_narrowed(tmp_path):
    model = parse("g (int64[1] x) => (int64[1] y) <int64 c = {5000000000}> {y = Add(x, c)}")
    with pytest.raises(opwright.IllegalModelError, match="'c' does not fit in int32"):
        opwright.rewrite(model, npu(tmp_path, Add='["int32"]'), allow_narrowing=True)


def test_float16_is_left_to_onnxruntime():
    model = parse("g (float16[2,2] x) => (float16[2,2] y) {y = MatMul(x, x)}")
    assert opwright.rewrite(model).report.changes == []


@pytest.mark.slow
def test_distilgpt2_in_bfloat16_runs_on_onnxruntime(tmp_path):
    import torch

    transformers = pytest.importorskip("transformers")
    network = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", dtype=torch.bfloat16, attn_implementation="eager"
    )

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, ids):
            return self.network(ids, use_cache=False).logits

    module, path = Logits().eval(), tmp_path / "model.onnx"
    ids = torch.tensor([[464, 3139, 286, 4881, 318, 6342, 11, 290, 262, 3139, 286, 4486, 318]])
    shapes = [{1: torch.export.Dim("length", max=1024)}]
    torch.onnx.export(module, (ids[:, :5],), path, dynamic_shapes=shapes, opset_version=22)
    assert not opwright.check(path, "cpu")
    (actual,) = run_stock(opwright.rewrite(path, verify=False), {"ids": ids.numpy()})
    with torch.no_grad():
        expected = from_torch(module(ids))
    assert_same([actual], [expected], 4e-2)
    assert actual[0, -1].astype(np.float32).argmax() == expected[0, -1].astype(np.float32).argmax()


@pytest.mark.parametrize(("name", "dtype"), [("double", np.float64), ("float", np.float32)])
def test_erf_without_a_kernel(tmp_path, name, dtype):
    model = parse(f"g ({name}[n] x) => ({name}[n] y) {{y = Erf(x)}}", opset=13)
    result = opwright.rewrite(model, npu(tmp_path, without=["Erf"]))
    x = np.r_[np.linspace(-7, 7, 5001), 1e-30, 1e30, -np.inf, np.nan].astype(dtype)
    (y,) = run_stock(result, {"x": x})
    assert (y.dtype, y.shape) == (x.dtype, x.shape)
    np.testing.assert_allclose(
        y, to_torch(x).erf().numpy(), rtol=1e-13 if name == "double" else 2e-6
    )

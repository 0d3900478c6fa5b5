"""Ill-typed files, against what PyTorch computes for the program that they came from."""

import re

import numpy as np
import onnx
import pytest
import torch

import opwright
from opwright.models.errors import IllegalModelError, MismatchError, RunError
from opwright.rewrites.repairs import casting
from tests.support import CASES, assert_same, cli, from_torch, parse, run_stock, to_torch

FEEDS = {
    "b": np.array([[True, False, True], [True, True, False]]),
    "u": np.array([[0, 200, 3], [255, 0, 1]], np.uint8),
    "i": np.array([[5, -2, 3], [7, 1, 9]], np.int32),
    "l": np.array([[4, 2, 3], [1, 16, 9]], np.int64),
    "h": np.array([[0.5, -2.25, 3], [1.5, 0.125, -9]], np.float16),
    "f": np.array([[0.1, 2.7, 3], [-1.3, 16.2, 9]], np.float32),
}
HEADER = "bool[2,3] b, uint8[2,3] u, int32[2,3] i, int64[2,3] l, float16[2,3] h, float[2,3] f"
WEIGHTS = "int64 one = {1}, int64[1] last = {1}, float third = {0.3}, int32[2] tall = {3, 2}"
# The output's type, the nodes, the value_info, and the program.
MENDABLE = {
    "cumsum of bool": ("int64", "y = CumSum(b, one)", "", "b.cumsum(1)"),
    "cumsum with a dtype": ("int32", "y = CumSum(b, one)", "", "b.cumsum(1, dtype=torch.int32)"),
    "cumsum declared as bool": ("bool", "y = CumSum(b, one)", "", "b.cumsum(1)"),
    "cumsum inside": ("float", "c = CumSum(b, one) y = Mul(c, f)", "", "b.cumsum(1) * f"),
    "sum of bool": ("int64", "y = ReduceSum(b, last)", "", "b.sum(1, keepdim=True)"),
    "sum of bytes": ("int64", "y = ReduceSum(u, last)", "", "u.sum(1, keepdim=True)"),
    "bool plus bool": ("bool", "y = Add(b, b)", "", "b + b"),
    "bools inside": ("float", "s = Add(b, b) y = Cast<to=1>(s)", "", "(b + b).float()"),
    "root of integers": ("float", "y = Sqrt(l)", "", "l.sqrt()"),
    "bytes as a condition": ("float", "y = Where(u, f, third)", "", "f.where(u.bool(), 0.3)"),
    "logic on bytes": ("bool", "y = And(u, b)", "", "u.logical_and(b)"),
    "shape in int32": ("float", "y = Reshape(f, tall)", "", "f.reshape(3, 2)"),
    "concat": ("float16", "y = Concat<axis=0>(l, h, b)", "", "torch.cat([l, h, b])"),
    "float times bool": ("float", "y = Mul(f, b)", "", "f * b"),
    "two integers": ("int64", "y = Sub(i, l)", "", "i - l"),
    "two floats": ("float", "y = Add(h, f)", "", "h + f"),
    "a scalar gives way": ("float16", "y = Mul(h, third)", "", "h * torch.tensor(0.3)"),
    "an integer scalar": ("int32", "y = Add(i, one)", "", "i + torch.tensor(1)"),
    "comparison": ("bool", "y = Less(l, f)", "", "l < f"),
    "branches": ("float", "y = Where(b, l, f)", "", "torch.where(b, l, f)"),
    "stale cast": ("float16", "k = Cast<to=1>(b) y = Mul(h, k)", "float16[2,3] k", "h * b"),
    "stale cast, unlabelled": ("float16", "k = Cast<to=1>(b) y = Mul(h, k)", "", "h * b"),
    "stale cast of the output": ("float16", "y = Cast<to=1>(l)", "", "l.half()"),
    "stale constant": (
        "float16",
        "k = Constant<value=float[1] {2}>() y = Mul(h, k)",
        "float16[1] k",
        "h * 2",
    ),
    "stale label": ("float16", "k = Relu(h) y = Neg(k)", "float[2,3] k", "-h.relu()"),
    "stale label on a cast": ("float16", "k = Cast<to=10>(l) y = Mul(h, k)", "float[2,3] k", "h*l"),
    "in a branch": (
        "float",
        """c = Cast<to=9>(one) y = If(c) <then_branch = t () => (float[2,3] p) {p = Add(f, l)},
                                          else_branch = e () => (float[2,3] q) {q = Neg(f)}>""",
        "",
        "f + l",
    ),
}
AMBIGUOUS = {
    "promotion against the output": ("float16", "y = Add(h, f)", "", "float16 or in float32"),
    "and against a later one": ("int64", "s = Add(l, f) y = Neg(s)", "", "float32 or in int64"),
    "no promotion": ("bool", "t = Transpose(f) p = MatMul(h, t) y = IsNaN(p)", "", "16 or in fl"),
    "integer division": ("bool", "q = Div(i, l) y = Equal(q, q)", "", "int32 or in int64"),
    "root declared as integer": ("int64", "y = Sqrt(l)", "", "float32 or in int64"),
    "output of another type": ("float16", "y = Relu(f)", "", "Cast to float16 is missing, or"),
    "a count taken for a bool": ("bool", "c = CumSum(b, one) y = And(c, b)", "", "logic .* Mul"),
    "cast or label": (
        "bool",
        "k = Cast<to=1>(l) y = Less(k, k)",
        "float16[2,3] k",
        "either it should make float16, or the value is float32",
    ),
}


def model_of(output, nodes, labels):
    inside = ", ".join(filter(None, (WEIGHTS, labels)))
    return parse(f"g ({HEADER}) => ({output}[?,?] y) <{inside}> {{{nodes}}}")


@pytest.mark.parametrize("name", MENDABLE)
def test_one_repair(name):
    *parts, program = MENDABLE[name]
    model = model_of(*parts)
    with pytest.raises(RunError):
        run_stock(model, FEEDS)
    findings = opwright.check(model, "cpu").findings
    assert findings and all(each.mended for each in findings)

    result = opwright.rewrite(model)
    assert result.report.repairs and result.report.verification
    onnx.checker.check_model(result.to_proto(), full_check=True)
    expected = eval(program, {"torch": torch} | {k: to_torch(v) for k, v in FEEDS.items()})
    tolerance = 2e-3 if expected.dtype == torch.float16 else 1e-6
    assert_same(run_stock(result, FEEDS), [from_torch(expected)], tolerance)
    assert opwright.rewrite(result.model, verify=False).report.repairs == []


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_two_repairs_are_both_named(name):
    *parts, both = AMBIGUOUS[name]
    with pytest.raises(IllegalModelError, match=both):
        opwright.rewrite(model_of(*parts))
    findings = opwright.check(model_of(*parts)).findings
    finding = next(each for each in findings if not each.mended)
    assert re.search(both, finding.obstacle)


@pytest.mark.parametrize("name", ["float times bool", "cumsum of bool", "comparison"])
def test_verification_finds_a_wrong_repair(name, monkeypatch):
    cast_input = casting.Caster.cast_input

    def negated(self, node, place, dtype):
        cast_input(self, node, place, dtype)
        extra = cast_input(self, node, place, dtype).producer()
        extra.op_type = "Neg"
        extra.attributes.clear()
        return extra.outputs[0]

    monkeypatch.setattr(casting.Caster, "cast_input", negated)
    with pytest.raises(MismatchError):
        opwright.rewrite(model_of(*MENDABLE[name][:3]))


def test_a_stale_mask_is_verified_with_wholly_masked_rows():
    model = parse(
        """g (float16[2,4] x, int64[2,4] attention_mask) => (float16[2,4] y)
        <float16[2,4] keep, float16 one = {15360}, float16 lowest = {64511}> {
            keep = Cast<to=1>(attention_mask)
            hide = Sub(one, keep) bias = Mul(hide, lowest) s = Add(x, bias) y = Softmax(s)
        }"""
    )
    feeds = {"x": np.tile(np.float16([-30, -20, 1, 2]), (2, 1))}
    feeds["attention_mask"] = np.array([[0, 0, 0, 0], [1, 1, 0, 0]])
    assert opwright.rewrite(model, inputs=feeds).report.verification
    assert opwright.rewrite(model).report.verification


def test_a_stale_cast_is_verified_between_float32_inputs_and_outputs():
    model = parse(
        """g (float[4,8] x, bool[4,4] b) => (float[4,8] y) <float16[4,4] k> {
            h = Cast<to=10>(x) t = Transpose(h) p = MatMul(h, t) k = Cast<to=1>(b) s = Sub(p, k)
            w = Softmax(s) z = MatMul(w, h) y = Cast<to=1>(z)
        }"""
    )
    assert opwright.rewrite(model).report.verification


def test_an_ill_typed_result_is_not_forgiven():
    sound = model_of("float", "k = Cast<to=1>(b) y = Mul(f, k)", "")
    assert not opwright.verify(sound, ill_typed := model_of("float", "y = Mul(f, b)", ""))
    assert opwright.verify(ill_typed, sound)


def test_the_commands_name_the_flaw(tmp_path):
    path = CASES / "invalid/fp16_stale_cast/model.onnx"
    problem = "Cast node 'Cast_0' makes float32, but the file declares 'keep' as float16"
    checked, rewritten = cli("check", path), cli("rewrite", path, "-o", tmp_path / "out.onnx")
    assert (checked.returncode, rewritten.returncode) == (1, 0)
    assert problem in checked.stdout
    assert rewritten.stdout.startswith(f"Repaired: {problem}; it now makes float16.")

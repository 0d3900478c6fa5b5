"""The order and the names of nodes, and annotations of shape."""

import numpy as np
import onnx
import pytest

import opwright
from tests.rewrites.lower.single_node import normal
from tests.support import assert_same, parse, run_stock

BRANCHES = """c = Cast<to=9>(one) y = If(c) <then_branch = a () => (float[N,3] p) {p = Neg(t)},
                                             else_branch = b () => (float[N,3] q) {q = Abs(t)}>"""
# The output's shape, the value_info, the nodes, what the report says, and whether `check` passes
# it for `cpu` and for `portable`. Each computes -relu(x).
FLAWED = {
    "names": ("N,3", "", "[n] t = Relu(x) [n] u = Neg(t) [n_1] y = Identity(u)", "'n'", (0, 0)),
    "order": ("N,3", "", "y = Neg(t) t = Relu(x)", "now in order", (1, 0)),
    "order around a branch": ("N,3", "", f"{BRANCHES} t = Relu(x)", "now in order", (1, 0)),
    "size": ("N,3", ", float[N,4] t", "t = Relu(x) y = Neg(t)", "graph makes [N,3]", (1, 0)),
    "rank": ("N,3", ", float[N] t", "t = Relu(x) y = Neg(t)", "'t' is declared as [N]", (1, 0)),
    "output": ("N,5", "", "t = Relu(x) y = Neg(t)", "'y' is declared as [N,5]", (1, 0)),
    "fixed batch": ("1,3", "", "t = Relu(x) y = Neg(t)", "'y' is declared as [1,3]", (1, 1)),
    "size that is read": (
        "N,3",
        ", float[1,3] t",
        "t = Relu(x) s = Shape(t) u = Neg(t) y = Reshape(u, s)",
        "'t' is declared as [1,3]",
        (1, 1),
    ),
    "name for twice the size": (
        "N,3",
        ", float[N,3] d",
        "t = Relu(x) d = Concat<axis=0>(t, t) e = Neg(d) y, z = Split<num_outputs=2>(e)",
        "graph makes [2*N,3]",
        (1, 1),
    ),
}


@pytest.mark.parametrize("name", FLAWED)
def test_flaw_is_named_and_repaired(name):
    shape, labels, nodes, said, verdicts = FLAWED[name]
    model = parse(f"g (float[N,3] x) => (float[{shape}] y) <int64 one = {{1}}{labels}> {{{nodes}}}")
    for target, is_legal in zip(("cpu", "portable"), verdicts, strict=True):
        checked = opwright.check(model, target)
        assert (len(checked.findings), len(checked.repairs)) == (1 - is_legal, is_legal)
    result = opwright.rewrite(model)
    (repair,) = result.report.repairs
    assert said in repair
    onnx.checker.check_model(result.to_proto(), full_check=True)
    x = normal(4, 3)
    assert_same(run_stock(result, {"x": x}), [-np.maximum(x, 0)])
    assert opwright.rewrite(result.model, verify=False).report.repairs == []


@pytest.mark.parametrize("label", ["float[5] w", "float16[2] w"])
def test_a_weight_is_declared_as_it_is_stored(label):
    model = parse("g (float[2] x) => (float[2] y) <float[2] w = {1, 2}> {y = Add(x, w)}")
    model.graph.value_info.extend(parse(f"g ({label}) => () {{}}").graph.input)
    assert not opwright.check(model) and opwright.check(model, "cpu")
    result = opwright.rewrite(model)
    assert "the weight 'w'" in result.report.repairs[0]
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert_same(run_stock(result, {"x": np.ones(2, np.float32)}), [np.float32([2, 3])])


def two_inputs(nodes):
    return parse(
        f"""g (float[2,C] a, float[2,C] b) => (float[?,?] y) <int64[1] last = {{1}}> {{
            p = Tanh(a) q = Exp(p) r = Sin(b) s = Exp(r) {nodes}
        }}"""
    )


def input_axes(result):
    return [each.type.tensor_type.shape.dim[1].dim_param for each in result.to_proto().graph.input]


@pytest.mark.parametrize(
    ("nodes", "combine"),
    [
        ("m = ReduceMax(q, last) y = Mul(s, m)", lambda q, s: s * q.max(1, keepdims=True)),
        ("y = Concat<axis=1>(q, s)", lambda q, s: np.hstack([q, s])),
    ],
)
def test_axes_that_never_meet_get_their_own_names(nodes, combine):
    result = opwright.rewrite(two_inputs(nodes))
    assert input_axes(result) == ["C", "C_of_b"]
    a, b = normal(2, 3), normal(2, 6)
    expected = combine(np.exp(np.tanh(a)), np.exp(np.sin(b)))
    assert_same(run_stock(result, {"a": a, "b": b}), [expected], 1e-5)


@pytest.mark.parametrize(
    "nodes",
    ["y = Add(q, s)", "t = Transpose(s) y = MatMul(q, t)", "n = Shape(q) y = Reshape(s, n)"],
)
def test_axes_that_meet_keep_their_name(nodes):
    result = opwright.rewrite(two_inputs(nodes), verify=False)
    assert (input_axes(result), result.report.repairs) == (["C", "C"], [])


@pytest.mark.parametrize("how", ["inputs", "shapes"])
def test_the_users_sizes_split_a_name(how):
    feeds = {"a": normal(2, 1), "b": normal(2, 6)}
    given = feeds if how == "inputs" else {name: each.shape for name, each in feeds.items()}
    result = opwright.rewrite(two_inputs("y = Add(q, s)"), **{how: given})
    assert input_axes(result) == ["C", "C_of_b"]
    assert "stands for 1 and for 6" in result.report.repairs[0]
    expected = np.exp(np.tanh(feeds["a"])) + np.exp(np.sin(feeds["b"]))
    assert_same(run_stock(result, feeds), [expected], 1e-5)

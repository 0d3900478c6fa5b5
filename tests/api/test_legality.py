import json

import onnx
import pytest

import opwright
from tests.rewrites.targets.described import npu
from tests.support import CASES, cli, parse

STALE_CAST = CASES / "invalid/fp16_stale_cast/model.onnx"
MIXED = parse(
    """g (bfloat16[2] a, double[2] b) => (bfloat16[2] y, double[2] z, double[2] w) {
        [first] p = Exp(a) [second] y = Exp(p) [wide] z = Atanh(b) [odd] w = vendor.Odd(b)
    }""",
    opset=20,
    domains=["vendor"],
)


def test_every_node_is_listed_with_whether_rewrite_mends_it():
    result = opwright.check(MIXED, "cpu")
    assert not result
    assert [(each.op, each.dtype, each.nodes, each.mended) for each in result.findings] == [
        ("Exp", "bfloat16", ["first", "second"], True),
        ("Atanh", "float64", ["wide"], False),
        ("vendor::Odd", "float64", ["odd"], False),
    ]
    assert "--allow-narrowing" in result.findings[1].obstacle


def test_nodes_in_functions_and_branches_are_found():
    model = parse(
        """g (bool c, bfloat16[2] x) => (bfloat16[2] y) {
            y = If(c) <then_branch = t () => (bfloat16[2] a) {[inner] a = Exp(x)},
                       else_branch = e () => (bfloat16[2] b) {b = local.Root(x)}>
        }
        <domain: "local", opset_import: ["": 18]> Root (u) => (v) {[body] v = Sqrt(u)}""",
        domains=["local"],
    )
    found = {(*each.nodes, each.mended) for each in opwright.check(model).findings}
    assert found == {("inner", True), ("body", True)}


@pytest.mark.parametrize(("op", "is_legal"), [("StringUpper", True), ("StringReverse", False)])
def test_only_ops_that_the_extensions_have_are_legal_in_their_domain(op, is_legal):
    text = f"g (string[1] x) => (string[1] y) {{y = ai.onnx.contrib.{op}(x)}}"
    assert opwright.check(parse(text, domains=["ai.onnx.contrib"]), "cpu").legal == is_legal


def test_the_source_line_is_the_innermost_outside_torch():
    model = parse("g (bfloat16[2] x) => (bfloat16[2] y) {e = Exp(x) y = Exp(e)}")
    torch_file = "/lib/site-packages/torch/nn/functional.py"
    stack = (
        f'File "a.py", line 1, in f\nFile "b.py", line 7, in g\nFile "{torch_file}", line 3, in h'
    )
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=stack)
    model.graph.node[1].doc_string = f"{torch_file}(3): h\nc.py(9): g\na.py(1): f\n"
    assert opwright.check(model).findings[0].sources == ["b.py:7", "c.py:9"]


def test_a_fused_file_is_legal_where_its_functions_run():
    model = parse("g (bool[N] m, float[N] x) => (float[N] y) <float v = {1}> {y = Where(m, v, x)}")
    result = opwright.check(opwright.rewrite(model, fuse=True).model, ["cpu", "tensorrt"])
    assert (result.is_legal_on("cpu"), result.is_legal_on("tensorrt")) == (True, False)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("Relu<slope=1>(x)", "no attribute 'slope'"),
        ("Cast(x)", "lacks the attribute 'to'"),
        ("Add(x)", "does not take 1 inputs"),
    ],
)
def test_invalid_nodes(call, cause):
    (finding,) = opwright.check(parse(f"g (float[2] x) => (float[2] y) {{y = {call}}}")).findings
    assert cause in finding.cause
    assert not finding.mended


@pytest.mark.parametrize("command", [["check"], ["rewrite", "-o", "out.onnx"]])
def test_a_stale_cast_is_named_and_nothing_is_written(tmp_path, command):
    outcome = cli(*command, STALE_CAST, cwd=tmp_path)
    assert outcome.returncode == 1
    assert "Cast_0" in outcome.stdout + outcome.stderr
    assert (
        "makes float32, but the file declares 'keep' as float16" in outcome.stdout + outcome.stderr
    )
    assert not list(tmp_path.iterdir())


def test_the_command_shows_targets_side_by_side(tmp_path):
    onnx.save(MIXED, path := tmp_path / "model.onnx")
    arguments = ["check", path, "--target", "cpu", "--target", npu(tmp_path)]
    rows = [line.split() for line in cli(*arguments).stdout.splitlines()]
    assert rows[:2] == [["Op", "Type", "cpu", "npu"], ["Exp", "bfloat16", "2", "mendable", "ok"]]
    assert json.loads(cli(*arguments, "--json").stdout)["legal"] is False


@pytest.mark.slow
def test_check_agrees_with_whether_onnxruntime_loads_the_node_tests():
    from opwright.tools.targets.node_tests import WILL_NOT_LOAD, node_tests, run_test

    tests = node_tests()
    disagreements = [
        test.name
        for test in tests
        if opwright.check(test.model, "cpu").legal
        == (run_test("cpu", test).status == WILL_NOT_LOAD)
    ]
    print(f"check disagrees on {len(disagreements)} of {len(tests)}:", *disagreements)
    assert len(disagreements) <= len(tests) // 100

import json

import onnx
import pytest

import opwright
from opwright.models.errors import RunError
from tests.rewrites.targets.described import npu
from tests.support import CASES, cli, data_sets, parse, run_stock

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


def test_the_command_shows_targets_side_by_side(tmp_path):
    onnx.save(MIXED, path := tmp_path / "model.onnx")
    arguments = ["check", path, "--target", "cpu", "--target", npu(tmp_path)]
    rows = [line.split() for line in cli(*arguments).stdout.splitlines()]
    assert rows[:2] == [["Op", "Type", "cpu", "npu"], ["Exp", "bfloat16", "2", "mendable", "ok"]]
    assert json.loads(cli(*arguments, "--json").stdout)["legal"] is False


# onnxruntime refuses a Range of vectors only where its own inference finds their rank.
RUN_ALTHOUGH_CHECK_OBJECTS = {
    "test_affine_grid_2d_align_corners_expanded",
    "test_affine_grid_2d_expanded",
    "test_affine_grid_3d_align_corners_expanded",
    "test_affine_grid_3d_expanded",
}
LOAD_BUT_FAIL_AS_CHECK_SAYS = {"test_attention_4d_diff_heads_mask4d_padded_kv"}
NEED_THE_EN_US_LOCALE = {
    "test_strnormalizer_export_monday_casesensintive_lower",
    "test_strnormalizer_export_monday_casesensintive_upper",
    "test_strnormalizer_export_monday_empty_output",
    "test_strnormalizer_export_monday_insensintive_upper_twodim",
}


@pytest.mark.slow
def test_check_agrees_with_whether_onnxruntime_loads_the_node_tests():
    from opwright.tools.targets.environments import process_of
    from opwright.tools.targets.node_tests import WILL_NOT_LOAD, node_tests, run_test

    disagreements, expected = set(), RUN_ALTHOUGH_CHECK_OBJECTS | LOAD_BUT_FAIL_AS_CHECK_SAYS
    for test in node_tests():
        checked, outcome = opwright.check(test.model, "cpu"), run_test(process_of("cpu"), test)
        assert checked.repairs == [], test.name
        if checked.legal == (outcome.status == WILL_NOT_LOAD):
            disagreements.add(test.name)
        if test.name in NEED_THE_EN_US_LOCALE and "locale" in outcome.detail:
            expected.add(test.name)
    assert disagreements == expected


def runs_on_onnxruntime(case):
    try:
        return all(
            run_stock(case / "model.onnx", feeds) is not None for feeds, _ in data_sets(case)
        )
    except RunError:
        return False


@pytest.mark.slow
def test_check_finds_nothing_in_a_case_that_runs():
    cases = {folder.parent for folder in CASES.glob("*/*/test_data_set_0")}
    flagged = {case for case in cases if opwright.check(case / "model.onnx", "cpu").findings}
    # It runs, but to a wrong sign of zero, of which `check` warns.
    expected = ["torch_dynamo_masked_fill_keeps_negzero"]
    assert [case.name for case in flagged if runs_on_onnxruntime(case)] == expected

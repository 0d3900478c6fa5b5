"""Rules from outside the source tree, and the checks that graph passes share with rules."""

import json
import os

import numpy as np
import onnx
import pytest

import opwright
from opwright.graph.facts import Facts
from opwright.models import loading
from opwright.rewrites import targets
from opwright.rewrites.engine.driver import Driver
from opwright.rewrites.engine.rule import graph_pass
from tests.support import assert_same, cli, op_types, parse, python, run_stock

DOUBLING = "g (float[n] x) => (float[n] y) { y = Add(x, x) }"
MY_RULES = '''
from opwright import Stage, rule

@rule(Stage.RECOGNIZE, "Add")
def double_by_product(g, node):
    """Write x + x as a product."""
    return g.Mul(node.inputs[0], 2) if node.inputs[0] is node.inputs[1] else None
'''


def test_the_commands_load_rules_from_a_file(tmp_path):
    (tmp_path / "my_rules.py").write_text(MY_RULES)
    onnx.save(parse(DOUBLING), tmp_path / "in.onnx")
    rewrite = ("rewrite", "in.onnx", "-o", "out.onnx", "--ops", "my_rules.py")
    for skip, expected in (((), "Mul"), (("--skip", "double-by-product"), "Add")):
        assert cli(*rewrite, *skip, cwd=tmp_path).returncode == 0
        assert op_types(tmp_path / "out.onnx") == [expected]
    listed = json.loads(cli("rules", "--ops", "my_rules.py", "--json", cwd=tmp_path).stdout)
    summaries = {row["rule"]: row["summary"] for row in listed}
    assert summaries["double-by-product"] == "Write x + x as a product."
    assert "skip-padded-rows" in summaries


@pytest.mark.parametrize("group", ["opwright.rules", "opwright.ops"])
def test_an_installed_package_adds_rules_through_an_entry_point(tmp_path, group):
    (tmp_path / "my_rules.py").write_text(MY_RULES)
    (metadata := tmp_path / "my_rules-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-rules\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[{group}]\nmine = my_rules\n")
    onnx.save(parse(DOUBLING), path := tmp_path / "in.onnx")
    code = "import opwright, sys; print(opwright.rewrite(sys.argv[1]).report.changes)"
    done = python(code, path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert "double-by-product" in done.stdout, done.stderr


def test_a_rule_with_a_reference_mends_a_foreign_node():
    @opwright.rule(opwright.Stage.LOWER, "vendor::Cube", reference=lambda node, x: [x[0] ** 3])
    def cube(g, node):
        return g.Mul(g.Mul(node.inputs[0], node.inputs[0]), node.inputs[0])

    model = parse("g (float[n] x) => (float[n] y) { y = vendor.Cube(x) }", domains=["vendor"])
    result = opwright.rewrite(model)
    assert_same(run_stock(result, {"x": np.float32([2, -3])}), [np.float32([8, -27])])


def test_a_rule_that_declines_is_reported():
    @opwright.rule(opwright.Stage.RECOGNIZE, "Add")
    def shy(g, node):
        raise opwright.Decline("not today")

    (declined,) = opwright.rewrite(parse(DOUBLING)).report.declined
    assert (declined.rule, declined.reason) == ("shy", "not today")


def fold_if(g, node):
    return g.Mul(node.inputs[0], 2)


def test_a_rule_may_have_the_name_of_a_built_in_one():
    """Or a release that adds a rule would break users' files."""
    opwright.rule(opwright.Stage.RECOGNIZE, "Add")(fold_if)
    assert op_types(opwright.rewrite(parse(DOUBLING))) == ["Mul"]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda g, node: 1 / 0, "failed on the Add node.*ZeroDivisionError"),
        (lambda g, node: [np.ones(3)], "must return values of the graph, not ndarray"),
    ],
)
def test_a_mistake_in_a_rule_is_named(function, message):
    opwright.rule(opwright.Stage.RECOGNIZE, "Add")(function)
    with pytest.raises(opwright.DefinitionError, match=message):
        opwright.rewrite(parse(DOUBLING))


@pytest.mark.parametrize("arguments", [("Add",), (opwright.Stage.FUSE,), (fold_if,)])
def test_a_rule_needs_a_stage_and_an_op(arguments):
    with pytest.raises(opwright.DefinitionError, match="needs a stage and its ops"):
        opwright.rule(*arguments)


def test_a_graph_pass_that_would_change_a_type_changes_nothing():
    @graph_pass(start=lambda graph: graph[0])
    def careless(g, node):
        return {node.outputs[0]: g.Cast(node.inputs[0], to=7)}

    model = loading.load(parse(DOUBLING))
    driver = Driver(Facts(model), targets.find("cpu"))
    driver.facts.sweep(model.graph)
    driver.run_pass(careless)
    assert (
        "tensor(int64) instead of tensor(float)" in driver.log.declined[model.graph[0]]["careless"]
    )
    assert [node.op_type for node in model.graph] == ["Add"]
    assert len(model.graph.inputs[0].uses()) == 2


def test_what_random_numbers_decide_is_no_constant():
    model = parse("""g () => (float[3] y) <float zero = {0}> {
        x = RandomNormal<shape = [3]>()  m = Less(x, zero)  y = Where(m, zero, x) }""")
    assert "MaskedFill" in op_types(opwright.rewrite(model, fuse=True))

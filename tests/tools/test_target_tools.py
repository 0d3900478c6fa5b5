"""The tools that find out what a runtime runs, and one case on each runtime that is here."""

import numpy as np
import onnx
import pytest

import opwright
from opwright.rewrites import targets
from opwright.rewrites.targets import adapter
from opwright.tools.targets import conformance, probing
from opwright.tools.targets.environments import process_of
from opwright.tools.targets.node_tests import PASS, NodeTest, run_test
from tests.api.test_cases import assert_matches
from tests.support import CASES, parse

X = np.float32([[-1, 2], [3, -4]])


def node_test(node, expected, inputs="float[2, 2] x", data=(X,), opset=18):
    text = f"g ({inputs}) => (float[2, 2] y) {{ y = {node} }}"
    return NodeTest("made", parse(text, opset), [(list(data), [expected])], 1e-5, 1e-6)


@pytest.mark.parametrize("runtime", ["cpu", "openvino", "webgpu"])
def test_a_rewritten_export_matches_on_each_runtime(runtime):
    if (
        runtime == "webgpu"
        and run_test(process_of(runtime), node_test("Neg(x)", -X)).status != PASS
    ):
        pytest.skip("WebGPU needs a GPU, or Mesa 25 for its software adapter")

    def run(model, feeds):
        return process_of(runtime).load(model)(feeds)

    case = CASES / "exports/torch_aten_masked_fill_scalar"
    with pytest.raises(Exception, match=r"(?i)aten"):
        process_of(runtime).load(onnx.load(case / "model.onnx"))
    assert_matches(run, opwright.rewrite(case / "model.onnx", runtime).to_proto(), case)


def test_probing_finds_the_types_that_run_and_drops_an_op_that_does_not():
    where = node_test("Where(m, x, x)", X, "bool[2, 2] m, float[2, 2] x", (X > 0, X))
    entries = probing.probe(
        process_of("cpu"), {"Where": [where], "Unheard": [node_test("Unheard(x)", X)]}
    )
    assert list(entries) == ["Where"]
    types = entries["Where"]["types"]["T"]
    assert {"float32", "int64", "uint8"} <= set(types)
    assert not {"bool", "int16"} & set(types)


def test_conformance_tells_a_mended_test_from_a_refused_one():
    flags = X > 0
    text = "g (bool[2, 2] m) => (bool[2, 2] y) { y = Where(m, m, m) }"
    mendable = NodeTest("where", parse(text), [([flags], [flags])], 0, 0)
    assert run_test(process_of("cpu"), mendable).status == "will not load"
    assert conformance.run_rewritten("cpu", process_of("cpu"), mendable).status == PASS
    assert (
        conformance.run_rewritten("cpu", process_of("cpu"), node_test("Unheard(x)", X)).status
        == "refused"
    )
    assert (
        conformance.run_rewritten("cpu", process_of("cpu"), node_test("Neg(x)", X)).status
        == "wrong result"
    )


@pytest.mark.parametrize("name", adapter.tables())
def test_each_table_says_how_it_is_known(name):
    (table,) = targets.find(name).runtimes
    assert ("by running it" in table.description) == bool(table.adapter.runner)
    assert ("not run" in table.description) == (not table.adapter.runner)

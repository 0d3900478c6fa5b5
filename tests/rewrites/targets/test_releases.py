"""Older releases of onnxruntime, and onnxruntime-web."""

import shutil

import numpy as np
import pytest

import opwright
from opwright.rewrites import targets
from opwright.rewrites.targets.runtimes.onnxruntime import releases
from opwright.rewrites.targets.runtimes.onnxruntime.old_faults import OLD_FAULTS
from opwright.tools.targets import cases, node_tests, probing, templates
from opwright.tools.targets.environments import process_of
from tests.support import CASES, assert_same, op_types, parse, run_stock

NEEDS_NODE = pytest.mark.skipif(not shutil.which("npm"), reason="needs Node")
HOSTS = ["onnxruntime@1.17", "onnxruntime@1.23", pytest.param("wasm", marks=NEEDS_NODE)]


def test_every_minor_release_has_a_table_that_takes_no_less_than_the_last():
    names = releases.names()
    assert names == [f"onnxruntime@1.{17 + step}" for step in range(len(names))]
    limits = [(each.opsets[-1], each.newest_ir_version) for each in map(targets.find, names)]
    assert limits[0] == (20, 9)
    assert limits == sorted(limits)


def test_a_kernel_that_came_later_is_avoided_only_where_it_is_missing():
    model = parse("g (int8[2] x) => (int8[2] y) {y = Add(x, x)}", opset=21)
    old, new = (opwright.rewrite(model, f"onnxruntime@{each}") for each in ("1.17.3", "1.30"))
    assert op_types(new) == ["Add"]
    assert "Cast" in op_types(old)
    assert (old.report.opset, old.model.ir_version) == (20, 9)
    assert_same(run_stock(old, {"x": np.int8([100, -3])}), [np.int8([-56, -6])])


def test_a_newer_version_of_an_unused_domain_is_dropped():
    model = parse("g (float[2] x) => (float[2] y) {y = Neg(x)}")
    model.opset_import.add(domain="ai.onnx.ml", version=5)
    proto = opwright.rewrite(model, "onnxruntime@1.17").to_proto()
    assert [each.domain for each in proto.opset_import] == [""]


@pytest.mark.parametrize("name", ["matmul-no-rows", "reverse-nothing", "float64-matmul-fusion"])
def test_the_way_around_a_fault_gives_the_same_values(name):
    (example,) = (each.fault.example for each in OLD_FAULTS if each.fault.name == name)
    test = templates.from_text(example)
    feeds = node_tests.feeds_of(test.model, test.data_sets[0][0])
    result = opwright.rewrite(test.model, "onnxruntime@1.17", verify=False)
    assert result.report.changes
    assert_same(run_stock(result, feeds), run_stock(test.model, feeds), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("fault", [each.fault for each in OLD_FAULTS], ids=lambda each: each.name)
def test_a_fault_is_mended_or_refused(host, fault):
    test = probing.with_expected(templates.from_text(fault.example))
    try:
        proto = opwright.rewrite(test.model, host, verify=False).to_proto()
    except opwright.IllegalModelError:
        assert fault.name in ("extreme-of-nothing", "inverse-real-dft")
    else:
        assert probing.passes(process_of(host), test._replace(model=proto))


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_every_case_matches(host):
    process = process_of(host)
    found = cases.read_cases([CASES / "exports", CASES / "field"], process.adapter)
    outcomes = {case.name: cases.measure(host, process, case)[1] for case in found}
    assert len(outcomes) > 60
    assert {name: each for name, each in outcomes.items() if each.status != node_tests.PASS} == {}

import re
from pathlib import Path

import numpy as np
import pytest

import opwright
from opwright.rewrites import targets
from tests.rewrites.targets.described import npu
from tests.support import CASES, assert_same, op_types, parse, run_stock

RELU = parse("g (float[2,3] x) => (float[2,3] y) {y = Relu(x)}")
FILL = parse("g (bool[N] m, float[N] x) => (float[N] y) <float v = {1}> {y = Where(m, v, x)}")


@pytest.mark.parametrize("name", [*targets.built_in_names(), "onednn", "OpenVINO"])
def test_each_target_runs_relu_and_names_its_version(name):
    assert op_types(opwright.rewrite(RELU, name, verify=False)) == ["Relu"]
    assert re.search(r"\d+\.\d+", targets.find(name).runtimes[0].description)


@pytest.mark.parametrize("name", ["coreml", "cuda", "tensorrt"])
def test_tables_that_were_only_read_say_so(name):
    assert targets.find(name).runtimes[0].description.endswith("not run")


@pytest.mark.parametrize(
    ("name", "message"),
    [("mkldnn", "use the target onednn"), ("gpu", "cuda"), ("absent.toml", "cannot read")],
)
def test_wrong_names(name, message):
    with pytest.raises(opwright.InputError, match=message):
        opwright.check(RELU, name)


@pytest.mark.parametrize(
    ("target", "op"),
    [
        ("cpu", "MaskedFill"),
        ("portable", "MaskedFill"),
        ("cuda", "Where"),
        (["cpu", "cuda"], "Where"),
    ],
)
def test_only_targets_that_run_our_kernels_get_them(target, op):
    assert op_types(opwright.rewrite(FILL, target, fuse=True)) == [op]


def test_several_targets_mean_legal_on_all(tmp_path):
    model = parse("g (bfloat16[2] x) => (bfloat16[2] y) {e = Exp(x) y = Relu(e)}")
    both = ["cpu", npu(tmp_path, without=["Relu"])]
    result = opwright.rewrite(model, both)
    assert opwright.check(result.model, both)
    assert not any(opwright.check(opwright.rewrite(model, each).model, both) for each in both[1:])


def test_the_model_is_moved_into_the_targets_opsets_and_ir_version(tmp_path):
    for opsets, expected in (("[9, 13]", 13), ("[20, 22]", 20)):
        target = npu(tmp_path, header=f"opsets = {opsets}\nir_version = 9")
        assert [each.op for each in opwright.check(RELU, target).findings] == ["(the file)"] * 2
        proto = opwright.rewrite(RELU, target).to_proto()
        assert proto.opset_import[0].version == expected
        assert proto.ir_version <= 9


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("true", None),
        ("false", "for it"),
        ('["float", "int8"]', None),
        ('["float16"]', "for float32"),
        ('{ types = { Tind = ["int32"] } }', "for int64"),
        ("{ attributes = { axis = [1] } }", "for it with axis=0"),
        ("{ refused_attributes = { axis = [0] } }", "for it with axis=0"),
        ('{ constant_inputs = ["indices"] }', "for it unless 'indices' is a constant"),
        ("{ ranks = [3, 4] }", "for it at rank 2"),
        ("{ opsets = [1, 12] }", "for it at opset 18"),
        ("[{ ranks = [3, 4] }, { attributes = { axis = [0] } }]", None),
    ],
)
def test_each_kind_of_limit(tmp_path, entry, cause):
    model = parse("g (float[2,3] x, int64 i) => (float[3] y) {y = Gather(x, i)}")
    found = [each.cause for each in opwright.check(model, npu(tmp_path, Gather=entry)).findings]
    assert found == ([f"npu has no kernel {cause}"] if cause else [])


def test_a_runtime_that_folds_constants_needs_no_kernel_for_them(tmp_path):
    model = parse("g (float[1] x) => (float[1] y) <float[1] w = {4}> {r = Sqrt(w) y = Mul(x, r)}")
    assert not opwright.check(model, npu(tmp_path, without=["Sqrt"]))
    assert opwright.check(model, npu(tmp_path, ["Sqrt"], "folds_constants = true"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[ops]", "format = 1"),
        ("format = 2\n[ops]", "format 2"),
        ("format = 1", r"no \[ops\]"),
        ("format = 1\nopset = 13\n[ops]", "did you mean 'opsets'"),
        ("format = 1\nopsets = 13\n[ops]", "opsets must be a list"),
        ("format = 1\nopsets = [17, 11]\n[ops]", r"\[first, last\]"),
        ("format = 1\n[ops]\nMatmul = true", "did you mean 'MatMul'"),
        ('format = 1\n[ops]\nAdd = ["flaot32"]', "did you mean 'float32'"),
        ('format = 1\n[ops]\nAdd = "float32"', "a list of types"),
        ("format = 1\n[ops]\nPad = { attributes = { mod = [1] } }", "did you mean 'mode'"),
        ("format = 1\n[ops]\nAdd = [", "npu.toml: "),
    ],
)
def test_mistakes_in_a_file_are_named(tmp_path, text, message):
    (tmp_path / "npu.toml").write_text(text)
    with pytest.raises(opwright.InputError, match=message):
        opwright.check(RELU, tmp_path / "npu.toml")


def test_the_manuals_example_as_notepad_saves_it(tmp_path):
    page = (Path(__file__).parents[3] / "docs/targets.md").read_text()
    example = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "npu.toml").write_text(example, "utf-8-sig", newline="\r\n")
    result = opwright.rewrite(CASES / "field/pad_reflect_opset20/model.onnx", tmp_path / "npu.toml")
    assert result.report.opset == 17
    assert set(op_types(result)) == {"Gather", "Concat"}


def test_what_cannot_be_mended_is_kept_on_request(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) {e = Exp(x) y = Relu(e)}")
    target = npu(tmp_path, without=["Exp", "Relu"])
    with pytest.raises(opwright.IllegalModelError, match="Exp node"):
        opwright.rewrite(model, target)
    result = opwright.rewrite(model, target, allow_partial=True)
    assert op_types(result) == ["Exp", "Max"]
    assert result.report.illegal == ["the Exp node that makes 'e': npu has no kernel for it"]


def test_a_known_wrong_result_is_steered_around_or_else_a_warning():
    model = parse(
        "g (bool[1] m, float[1] x) => (float[1] y) <float v = {-0.0}> {y = Where(m, v, x)}"
    )
    assert [each.runs for each in opwright.check(model).findings] == [True]
    (y,) = run_stock(opwright.rewrite(model), {"m": np.array([True]), "x": np.ones(1, "f")})
    assert_same([np.signbit(y)], [np.array([True])])
    assert opwright.rewrite(model, skip=["where-keeping-negative-zero"]).report.warnings


def test_a_partial_rewrite_leaves_a_node_whose_lowering_would_not_run_either(tmp_path):
    target = npu(tmp_path, without=("Range", "Loop", "Relu"))
    model = parse("""g (float n) => (float[m] y) <float zero = {0}, float one = {1}>
        { steps = Range(zero, n, one)  y = Relu(steps) }""")
    result = opwright.rewrite(model, target, allow_partial=True, verify=False)
    assert op_types(result) == ["Range", "Max"]
    assert [line.split()[1] for line in result.report.illegal] == ["Range"]
    assert_same(run_stock(result, {"n": np.array(3, np.float32)}), [np.float32([0, 1, 2])])

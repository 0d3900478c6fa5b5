"""Target files that build on another, or that name a runtime."""

import shlex
import shutil

import onnx
import pytest

import opwright
from opwright.rewrites.targets import adapter
from tests.support import cli, op_types, parse

RELU = parse("g (float[2,3] x) => (float[2,3] y) {y = Relu(x)}")
DOUBLE = parse("g (double[2] x) => (double[2] y) {y = Neg(x)}")
CONV = "g ({0}[1,1,4] x, {0}[1,1,2] w) => ({0}[1,1,3] y) {{y = Conv(x, w)}}"


def target(folder, text, name="mine"):
    (folder / f"{name}.toml").write_text(f"format = 1\n{text}")
    return folder / f"{name}.toml"


def causes(model, path):
    return [each.cause for each in opwright.check(model, path).findings]


def test_a_copy_and_an_extension_keep_the_quirks(tmp_path):
    expected = ["OpenVINO computes float64 in float32"]
    copy = shutil.copy(adapter.tables()["openvino"], tmp_path / "copy.toml")
    assert causes(DOUBLE, copy) == causes(DOUBLE, "openvino") == expected
    assert causes(DOUBLE, target(tmp_path, 'extends = "openvino"')) == expected
    assert causes(DOUBLE, target(tmp_path, 'name = "openvino"\n[ops]\nNeg = true')) == expected


@pytest.mark.parametrize("base", ["openvino", "onnxruntime@1.17", "wasm", "cpu", "portable"])
def test_a_removed_op_is_lowered(tmp_path, base):
    path = target(tmp_path, f'extends = "{base}"\n[ops]\nRelu = false')
    assert op_types(opwright.rewrite(RELU, path, verify=False)) == ["Max"]


def test_an_op_is_added(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) {y = vendor.Op(x)}", domains=["vendor"])
    assert not opwright.check(model, "openvino")
    assert opwright.check(
        model, target(tmp_path, 'extends = "openvino"\n[ops]\n"vendor::Op" = true')
    )


def test_a_limit_keeps_the_inherited_ones(tmp_path):
    target(tmp_path, '[ops]\nConv = ["float32"]', "base")
    path = target(tmp_path, 'extends = "base.toml"\n[ops]\nConv = { ranks = [4, 4] }')
    assert causes(parse(CONV.format("float")), path) == ["mine has no kernel for it at rank 3"]
    assert causes(parse(CONV.format("double")), path) == ["mine has no kernel for float64"]


def test_types_limit_every_inherited_op(tmp_path):
    path = target(tmp_path, 'extends = "onnxruntime@1.20"\ntypes = ["float32"]')
    assert causes(RELU, path) == []
    assert causes(DOUBLE, path) == ["mine has no kernel for float64"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "mine.toml"', "extends itself"),
        ('extends = "openvin"', "there is no target 'openvin'"),
        ("extends = 3", "extends must be text"),
        ('runtime = "openvin"\n[ops]', "did you mean 'openvino'"),
        ('extends = "wasm"\nfaults = ["none"]', "'none' is no fault"),
        ('extends = "wasm"\nstatic_shapes = 1', "true or false"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(opwright.InputError, match=message):
        opwright.check(RELU, target(tmp_path, text))


def test_a_demand_for_static_shapes_gives_an_option_that_works(tmp_path):
    path = target(tmp_path, 'extends = "cpu"\nstatic_shapes = true')
    model = parse("g (float[N,3] x, float[3] b) => (float[N,3] y) {y = Add(x, b)}")
    assert not opwright.check(model, path)
    with pytest.raises(opwright.IllegalModelError, match="give --static --shape x=1,3,") as refusal:
        opwright.rewrite(model, path)
    option = shlex.split(str(refusal.value).partition("give ")[2].partition(", or")[0])
    onnx.save(model, tmp_path / "in.onnx")
    done = cli("rewrite", "in.onnx", "-o", "out.onnx", "--target", path, *option, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert opwright.check(tmp_path / "out.onnx", path)


def test_an_input_of_a_type_that_cannot_be_fed_is_refused():
    model = parse("g (bfloat16[2] x) => (bfloat16[2] y) {y = Identity(x)}")
    with pytest.raises(opwright.IllegalModelError, match="wasm takes no input of type bfloat16"):
        opwright.rewrite(model, "wasm")

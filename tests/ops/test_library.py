"""Libraries from `opwright build`, in stock onnxruntime. tests/hosts has other hosts and CPUs."""

import json
import shutil
from typing import Literal

import numpy as np
import onnx
import onnxruntime
import pytest

import opwright
from opwright import DefinitionError, IllegalModelError, InputError
from opwright.ops.kernel import output, require
from tests.support import assert_same, cli, parse, python

X, MASK = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([True, False, True])


def _shift_reference(
    x, bias=None, *, steps=(1, 2), scale=0.5, mode="up", sign: Literal["+", "-"] = "+"
):
    raise NotImplementedError


def _shift(ctx, x, bias, steps, scale, mode, sign):
    require(x.data.size < 7, "{} elements are too many", x.data.size)
    if x.data[0] < 0:
        raise ArithmeticError('no "négative" \\ numbers')
    y = output(ctx, 0, x.shape, x.data.dtype)
    for index in range(y.size):
        y[index] = x.data[index] * scale + steps.sum() + 100 * (mode == "up") + 1000 * sign


def _define(name, **parts):
    usual = {"inputs": {"x": "T"}, "outputs": {"y": "T"}, "reference": lambda x: x}
    types = {"T": [np.float32, np.float64]}
    opwright.define_op(name, domain="test.library", types=types, **usual | parts)


_define("Shift", inputs={"x": "T", "bias": "T"}, reference=_shift_reference, cpu=_shift)
_define("OnlyNumpy")
_define("Allocates", cpu=lambda ctx, x: np.zeros(3))


def model_of(node, kind="float"):
    text = f"g ({kind}[a, b] x) => ({kind}[a, b] y) {{ y = test.library.{node} }}"
    return parse(text, domains=["test.library"])


def fused_fill():
    text = """g (float[b, n] x, bool[k] mask) => (float[b, n] y) <float value = {-7}>
        { y = Where(mask, value, x) }"""
    return opwright.rewrite(parse(text), fuse=True, verify=False).to_proto()


def open_on(library, model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.fixture(scope="module")
def shifts(tmp_path_factory):
    models = [model_of("Shift(x)"), model_of('Shift<mode = "down">(x)')]
    return opwright.build(models, tmp_path_factory.mktemp("library") / "shifts.so").path


@pytest.fixture(scope="module")
def fills(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    onnx.save(fused_fill(), folder / "fill.onnx")
    done = cli("build", "fill.onnx", "-o", "new/fills.so", "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["kernels"] == ["MaskedFill(x, mask, value) float32"]
    return folder / "new/fills.so"


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ("", X / 2 + 103),
        ('<mode = "down", steps = [5, 6, 7], scale = 2.0, sign = "-">', X * 2 + 1018),
    ],
)
def test_a_users_kernel_gets_its_attributes(shifts, attributes, expected):
    assert_same(open_on(shifts, model_of(f"Shift{attributes}(x)")).run(None, {"x": X}), [expected])


def test_errors_keep_their_wording(shifts):
    session = open_on(shifts, model_of("Shift(x)"))
    with pytest.raises(Exception, match="8 elements are too many"):
        session.run(None, {"x": np.ones((2, 4), np.float32)})
    with pytest.raises(Exception, match=r'ArithmeticError: no "négative" \\ numbers'):
        session.run(None, {"x": X - 1})


@pytest.mark.parametrize(
    ("node", "kind", "message"),
    [
        ("Shift(x)", "double", "no kernel for float64 .* `opwright build` again"),
        ("Shift(x, x)", "float", "`opwright build` again"),
        ('Shift<mode = "left">(x)', "float", "`opwright build` again"),
        ('Shift<sign = "*">(x)', "float", r"Shift: the attribute sign must be \+ or -"),
        ("Shift<steps = 3>(x)", "float", "the attribute steps must be ints"),
        ("Shift<steps = [1.5]>(x)", "float", "the attribute steps must be ints"),
        ("Shift<scale = 1>(x)", "float", "the attribute scale must be float"),
    ],
)
def test_a_node_that_the_library_cannot_run_is_refused(shifts, node, kind, message):
    with pytest.raises(Exception, match=message):
        open_on(shifts, model_of(node, kind))


def test_two_libraries_and_a_stored_body_share_a_process(shifts, fills):
    feeds, filled = {"x": X, "mask": MASK}, np.where(MASK, np.float32(-7), X)
    on_kernel, on_body = open_on(fills, fused_fill()), open_on(shifts, fused_fill())
    in_python = opwright.InferenceSession(fused_fill().SerializeToString())
    for session in (on_kernel, on_body, in_python):
        assert_same(session.run(None, feeds), [filled])
    assert_same(open_on(shifts, model_of("Shift(x)")).run(None, {"x": X}), [X / 2 + 103])
    with pytest.raises(Exception, match="sizes 3 and 2 do not broadcast"):
        on_kernel.run(None, feeds | {"mask": MASK[:2]})
    with pytest.raises(Exception, match="Where node"):
        on_body.run(None, feeds | {"mask": MASK[:2]})


def test_one_domain_cannot_come_from_two_libraries(fills, tmp_path):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(fills))
    with pytest.raises(Exception, match="build one library for all of the models"):
        options.register_custom_ops_library(str(shutil.copy(fills, tmp_path)))


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        (model_of("OnlyNumpy(x)"), IllegalModelError, "OnlyNumpy has only a NumPy function"),
        (model_of("Allocates(x)"), DefinitionError, "Allocates: its kernel does not compile"),
        (model_of("Unheard(x)"), InputError, "Unheard is not in the library.*--ops"),
        (model_of("Shift(x)", "int8"), InputError, "x must be float32 or float64, not int8"),
        (parse("g (float x) => (float y) { y = Neg(x) }"), InputError, "rewrite --fuse"),
    ],
    ids=["numpy", "broken", "unknown", "dtype", "unfused"],
)
def test_what_cannot_be_built_is_named(model, error, message, tmp_path):
    with pytest.raises(error, match=message):
        opwright.build(model, tmp_path / "kernels.so")
    assert not list(tmp_path.iterdir())


def test_bad_calls_lose_nothing(tmp_path, monkeypatch):
    model = tmp_path / "model.onnx"
    onnx.save(model_of("Shift(x)"), model)
    with pytest.raises(InputError, match="is not a library"):
        opwright.build(model, model)
    with pytest.raises(InputError, match="the platforms are linux-x86_64, linux-aarch64"):
        opwright.build(model, tmp_path / "kernels.so", "windows")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(InputError, match="no-such-compiler was not found"):
        opwright.build(model, tmp_path / "kernels.so")
    assert list(tmp_path.iterdir()) == [model]
    assert onnx.load(model) == model_of("Shift(x)")


def test_rewriting_needs_neither_the_shim_nor_posix(tmp_path):
    script = """
import os, sys
import onnx, onnx_ir, onnxruntime, sympy
sys.modules.update(dict.fromkeys(["opwright.ops.bridge._shim", "fcntl", "resource", "numba"]))
for name in ("fork", "register_at_fork", "getuid", "fchmod", "sched_getaffinity", "sysconf"):
    delattr(os, name)
import opwright
from opwright.models import examples
source, path = examples.paths()[0], sys.argv[1]
opwright.check(source)
opwright.rewrite(source, fuse=True).save(path)
outcome = opwright.verify(source, path)
print(outcome.status, outcome.detail)
opwright.InferenceSession(path)
"""
    done = python(script, tmp_path / "fused.onnx")
    assert done.stdout.startswith("verified"), done.stderr
    assert "the kernels were not run" in done.stdout
    assert "install a C compiler" in done.stderr

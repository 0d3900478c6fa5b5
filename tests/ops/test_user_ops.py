"""Ops defined by users, from the definition to a session."""

import os
from typing import Literal

import numpy as np
import onnx
import onnxruntime
import pytest

import opwright
from opwright import DefinitionError, IllegalModelError, InputError, MismatchError, Sample, Scalar
from opwright.ops import catalog
from opwright.ops.kernel import output, require
from tests.support import assert_same, cli, kernels_that_ran, op_types, parse, python, run_stock

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(autouse=True)
def own_catalog(monkeypatch):
    catalog.all_ops()
    monkeypatch.setattr(catalog, "_ops", dict(catalog._ops))


def define(name="Mine", **parts):
    usual = {
        "inputs": {"x": np.float32},
        "outputs": {"y": np.float32},
        "reference": lambda x: x * 2,
    }
    return opwright.define_op(name, **({"domain": "user"} | usual | parts))


def model_of(body, domains=("user",)):
    return parse(f"g (float[a,b] x) => (float[?,?] y) {{ {body} }}", domains=domains)


def run(model, **feeds):
    return opwright.InferenceSession(model.SerializeToString()).run(None, feeds or {"x": X})


def test_a_numpy_op_reads_the_callers_own_buffer():
    seen = []

    def reference(x):
        seen.append((x.ctypes.data, x.flags.writeable))
        return x.T

    define(reference=reference)
    assert_same(run(model_of("y = user.Mine(x)")), [X.T])
    assert seen == [(X.ctypes.data, False)]


def with_attributes(
    x,
    bias=None,
    *,
    count: int,
    scale=0.1,
    mode="sum",
    flag=False,
    steps=(1, 2),
    weights: list[float] = (0.5,),
):
    total = count + scale + flag + sum(steps) + sum(weights) + (mode == "twice")
    return x + x.dtype.type(total) + (0 if bias is None else bias)


def attributes_kernel(ctx, x, bias, count, scale, mode, flag, steps, weights):
    y = output(ctx, 0, x.shape, x.data.dtype)
    total = count + scale + flag + steps.sum() + weights.sum() + (mode == "twice")
    for index in range(y.size):
        y[index] = x.data[index] + total
        if bias is not None:
            y[index] += bias


@pytest.mark.parametrize("cpu", [None, attributes_kernel], ids=["numpy", "numba"])
def test_every_kind_of_attribute_and_an_optional_input(cpu):
    inputs = {"x": np.float64, "bias": Scalar(np.float64)}
    op = define(inputs=inputs, outputs={"y": np.float64}, reference=with_attributes, cpu=cpu)
    x = X.astype(np.float64)
    model = parse(
        """g (double[2,3] x, double b) => (double[2,3] y, double[2,3] z) {
        y = user.Mine<count = 1, scale = 0.25, mode = "twice", flag = 1,
                      steps = [7], weights = [1.5, 2.0]>(x, b)
        z = user.Mine<count = 2>(x) }""",
        domains=["user"],
    )
    assert_same(run(model, x=x, b=np.array(100.0)), [x + 113.75, x + 5.6], 1e-12)
    assert opwright.rewrite(model, "cpu").report.verification.status == "verified"
    samples = [
        Sample(x, count=1, scale=0.3, weights=[0.1, 1], steps=[], flag=True),
        Sample(x, 2.0, count=0),
    ]
    assert opwright.check_op(op, samples) == 2


def test_a_stored_body_and_the_kernel_both_answer_to_a_numbered_name(tmp_path):
    def decompose(g, x, *, mode):
        return g.Mul(x, {"keep": 1, "twice": 2, "thrice": 3}[mode])

    define(reference=with_a_choice, cpu=choice_kernel, decompose=decompose)
    model = model_of('t = user.Mine<mode = "twice">(x)  y = user.Mine<mode = "thrice">(t)')
    result = opwright.rewrite(model, fuse=True, verify=False).to_proto()
    assert [node.op_type for node in result.graph.node] == ["Mine__1", "Mine__2"]
    assert kernels_that_ran(result, {"x": X}, tmp_path) == ["Mine", "Mine"]
    assert_same(run(result), [X * 6])
    assert_same(run_stock(result, {"x": X}), [X * 6])
    with pytest.raises(DefinitionError, match="cannot end in"):
        define("Mine__2")


def with_a_choice(x, *, mode: Literal["keep", "twice", "thrice"] = "keep"):
    return x * {"keep": 1, "twice": 2, "thrice": 3}[mode]


def choice_kernel(ctx, x, mode):
    y = output(ctx, 0, x.shape, x.data.dtype)
    for index in range(y.size):
        y[index] = x.data[index] * (mode + 1)


@pytest.mark.parametrize("cpu", [None, choice_kernel], ids=["numpy", "numba"])
def test_a_choice_of_strings(cpu):
    define(reference=with_a_choice, cpu=cpu)
    assert_same(run(model_of('y = user.Mine<mode = "thrice">(x)')), [3 * X])
    assert_same(run(model_of("y = user.Mine(x)")), [X])
    for use in (run, opwright.rewrite):
        with pytest.raises(Exception, match="mode must be keep or twice or thrice"):
            use(model_of('y = user.Mine<mode = "once">(x)'))


def test_several_outputs_whose_sizes_follow_the_data():
    outputs = {"values": "T", "counts": np.int64}
    types = {"T": [np.float32, "int8", "bfloat16"]}
    define(
        inputs={"x": "T"},
        outputs=outputs,
        types=types,
        reference=lambda x: np.unique(x, return_counts=True),
    )
    model = parse(
        "g (int8[n] x) => (int8[k] v, int64[k] c) { v, c = user.Mine(x) }", domains=["user"]
    )
    assert_same(run(model, x=np.int8([3, 1, 3])), [np.int8([1, 3]), np.int64([1, 2])])


def refusing_kernel(ctx, x):
    require(x.shape.size == 1, "the rank is {}", x.shape.size)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"reference": lambda x: 1 // 0}, "ZeroDivisionError"),
        ({"reference": lambda x: x.astype(np.float64)}, "is float64, but the op declares float32"),
        ({"reference": lambda x: np.negative(x, out=x)}, "read-only"),
        ({"reference": lambda x: (x, x)}, "gives a tuple, but the op has one output"),
        ({"reference": lambda x: None}, "gives None"),
        ({"cpu": refusing_kernel}, "the rank is 2"),
        ({"cpu": lambda ctx, x: np.zeros(3)}, "use `scratch` for memory"),
    ],
)
def test_a_fault_in_the_users_code_is_reported(parts, message):
    define(**parts)
    with pytest.raises(Exception, match=message):
        run(model_of("y = user.Mine(x)"))


def postponed(x: "OnlyForTypeCheckers", *, axis: "int"):  # noqa: F821
    return x


def test_annotations_of_inputs_are_not_evaluated():
    assert define(reference=postponed).attributes[0].kind == "int"


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"name": "user::Mine"}, "a domain goes in `domain`"),
        ({"name": "MaskedFill", "domain": "opwright"}, "already defines it"),
        ({"name": "Relu", "domain": ""}, "ONNX's own domain"),
        ({"inputs": [np.float32]}, "`inputs` must be a dict"),
        (
            {"inputs": {"data": np.float32}},
            r"the inputs are \(data\), but the reference takes \(x\)",
        ),
        ({"inputs": {"x": "T"}}, "'T' is missing from `types`"),
        ({"inputs": {"x": None}}, "None is not a dtype"),
        ({"inputs": {"x": np.complex64}}, "complex64 is not a dtype that ops can take"),
        ({"inputs": {"x": str}}, "strings need a decomposition"),
        ({"inputs": {"x": "T"}, "types": {"T": np.float32}}, "T needs a list of dtypes"),
        ({"outputs": {}}, "it has no outputs"),
        ({"outputs": {"y": "U"}, "types": {"U": [np.int8]}}, "U needs dtypes and a required input"),
        ({"reference": lambda x, axis=0: x}, "attributes go after a `\\*`"),
        ({"reference": lambda *inputs: 0}, "without \\*args"),
        ({"reference": lambda x, *, axis: x}, "annotate the attribute axis"),
        ({"reference": lambda x, *, axis=None: x}, "axis cannot default to None"),
        ({"decompose": lambda x: x}, r"`decompose` must take \(builder, x\)"),
        ({"cpu": lambda x: x}, r"`cpu` must take \(ctx, x\)"),
        ({"cpu": "kernels.mine"}, "module:function"),
    ],
)
def test_a_mistake_is_explained_when_the_op_is_defined(parts, message):
    with pytest.raises(DefinitionError, match=message):
        define(**parts)


def copying_kernel(ctx, x):
    y = output(ctx, 0, x.shape, x.data.dtype)
    for index in range(y.size):
        y[index] = x.data[index]


@pytest.mark.parametrize(
    ("parts", "sample", "message"),
    [
        ({"cpu": copying_kernel}, Sample(X), "the kernel"),
        ({"decompose": lambda g, x: g.Mul(x, 3)}, Sample(X), "the decomposition"),
        ({"decompose": lambda g, x: g.Twice(x)}, Sample(X), "ONNX has no Twice"),
        ({"shapes": lambda x: [x.shape[::-1]]}, Sample(X), r"the shape rule: it gives \[3, 2\]"),
        ({"shapes": lambda x: x.shape}, Sample(X), "a list with a shape for each output"),
        ({"outputs": {"y": np.int8}}, Sample(X), "the reference: it gives"),
        ({}, Sample([1.0]), "x must be float32, not float64"),
        ({}, Sample(X, axes=1), "it has no attribute axes"),
        ({}, Sample(X, raises="oops"), "it should fail"),
    ],
)
def test_check_op_names_the_part_at_fault(parts, sample, message):
    with pytest.raises(MismatchError, match=message):
        opwright.check_op(define(**parts), [sample])


@pytest.mark.parametrize("samples", [None, [], [(X,)]])
def test_check_op_needs_samples(samples):
    with pytest.raises(DefinitionError, match="sample"):
        opwright.check_op(define(), samples)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Mine<axes = 1>(x)", "it has no attribute axes"),
        ("Mine<axis = 1.5>(x)", "the attribute axis must be int"),
        ("Mine(x, x)", "there are 2 inputs, expected 1"),
    ],
)
def test_a_node_that_does_not_fit_its_op_is_refused(node, message):
    define(reference=lambda x, *, axis=0: x)
    with pytest.raises(InputError, match=message):
        opwright.rewrite(model_of(f"y = user.{node}"), "cpu")


def test_a_decomposition_may_refuse_a_node():
    def decompose(g, x):
        raise ValueError("not this one")

    define(decompose=decompose)
    with pytest.raises(IllegalModelError, match="not this one"):
        opwright.rewrite(model_of("y = user.Mine(x)"))


def test_an_op_without_a_decomposition_is_kept_only_for_cpu():
    define()
    model = model_of("y = user.Mine(x)")
    with pytest.raises(IllegalModelError, match="--target cpu keeps it"):
        opwright.rewrite(model)
    assert_same(run(opwright.rewrite(model, "cpu").to_proto()), [X * 2])


MODULE = """
import numpy as np, opwright
opwright.define_op("Mine", domain="user", inputs={"x": np.float32}, outputs={"y": np.float32},
                   reference=lambda x: x * 2, decompose=lambda g, x: g.Add(x, x))
"""


def test_ops_option_takes_a_modules_name(tmp_path):
    (tmp_path / "my_ops.py").write_text(MODULE)
    onnx.save(model_of("y = user.Mine(x)"), tmp_path / "in.onnx")
    done = cli("rewrite", "in.onnx", "-o", "out.onnx", "--ops", "my_ops", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_same(run_stock(tmp_path / "out.onnx", {"x": X}), [X * 2])


def test_a_broken_module_is_reported_with_its_line(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # which also undoes what loading adds to the path
    (tmp_path / "broken_ops.py").write_text("import math\nmath.sqrt(-1)\n")
    with pytest.raises(InputError, match=r"ValueError.*broken_ops.py, line 2"):
        catalog.load_module(str(tmp_path / "broken_ops.py"))


@pytest.mark.parametrize(
    ("source", "expected"),
    [(MODULE, "Mine"), ("import missing_library", "cannot load ops from the plug-in mine")],
    ids=["sound", "broken"],
)
def test_an_installed_package_adds_ops_through_an_entry_point(tmp_path, source, expected):
    (tmp_path / "my_ops.py").write_text(source)
    (metadata := tmp_path / "my_ops-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-ops\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[opwright.ops]\nmine = my_ops\n")
    code = "from opwright.ops import catalog; print(catalog.find('user', 'Mine').name)"
    done = python(code, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert expected in done.stdout + done.stderr


def test_ops_of_onnxruntime_extensions_pass_through_and_run_beside_ours():
    pytest.importorskip("onnxruntime_extensions")
    define()
    model = parse(
        """g (string[n] text, float[2,3] x, bool[2,3] m) => (string[n] loud, float[2,3] y)
        <float v = {7}> {
        loud = ai.onnx.contrib.StringUpper(text)
        negative, positive = ai.onnx.contrib.NegPos(x)
        doubled = user.Mine(positive)
        y = opwright.MaskedFill(doubled, m, v) }""",
        domains=["ai.onnx.contrib", "user", "opwright"],
    )
    result = opwright.rewrite(model, fuse=True)
    assert result.report.verification.status == "verified", result.report.verification.detail
    assert op_types(result) == op_types(model)
    feeds = {"text": np.array(["ab", "c"], object), "x": X - 2, "m": X == 5}
    expected = [np.array(["AB", "C"], object), np.float32([[0, 0, 0], [2, 4, 7]])]
    assert_same(run(result.to_proto(), **feeds), expected)
    options = onnxruntime.SessionOptions()
    for _ in range(2):
        session = opwright.InferenceSession(result.to_proto().SerializeToString(), options)
        assert_same(session.run(None, feeds), expected)


def test_row_inputs_must_be_inputs_and_true():
    def define(row_inputs):
        return opwright.define_op(
            "CentreColumns",
            domain="test.rows",
            inputs={"x": np.float32},
            outputs={"y": np.float32},
            reference=lambda x: x - x.mean(0),
            row_inputs=row_inputs,
        )

    with pytest.raises(opwright.DefinitionError, match=r"names from \(x\)"):
        define(["y"])
    with pytest.raises(opwright.MismatchError, match="row_inputs"):
        opwright.check_op(define(["x"]), [opwright.Sample(np.eye(3, dtype=np.float32))])

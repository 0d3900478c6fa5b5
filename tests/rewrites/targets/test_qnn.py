"""Each model is compared on onnxruntime's CPU provider, and in the slow tests on the simulator."""

import numpy as np
import onnx
import onnx.reference
import pytest

import opwright
from opwright.models.errors import IllegalModelError
from opwright.tools.targets.environments import process_of
from tests.support import assert_same, op_types, parse, run_stock

MASK = [[0, 0, 0], [1, 0, 1]]
X = [[0.5, -1.25, 2], [3, 0.25, -2]]
FILL = "({0}[2,3] x, bool[2,3] m) => ({0}[2,3] y) <{0} c = {{{1}}}> {{y = Where(m, c, x)}}"
GUARDED = """(float[2,3] x, bool[2,3] m) => (float[2,3] y) <float z = {0}, float c = {-inf}> {
    b = Where(m, z, c)  s = Add(x, b)  p = Softmax(s)  n = IsNaN(p)  y = Where(n, z, p) }"""
# The model, its inputs, and an op that the result must have.
MENDED = {
    "int8 fill": (FILL.format("int8", -7), [[[-128, 0, 127], [1, -3, 2]], MASK], "QuantizeLinear"),
    "int16 fill": (
        FILL.format("int16", 2049),
        [[[-32768, 4097, 32767], [1, -3, 2]], MASK],
        "QuantizeLinear",
    ),
    "bool fill": (FILL.format("bool", 1), [[[0, 1, 0], [0, 0, 1]], MASK], "Or"),
    "float16 infinity": (
        """(float16[2,3] x, bool[2,3] m) => (float16[2,3] y) <float16 c = {64512}> {
        y = Where(m, c, x) }""",
        [X, MASK],
        "Where",
    ),
    "wrapping cast": (
        "(int32[4] x) => (int8[4] y) {y = Cast<to=3>(x)}",
        [[300, -129, 128, 5]],
        "Div",
    ),
    "cast to bool": ("(int64[3] x) => (bool[3] y) {y = Cast<to=9>(x)}", [[-1, 0, 256]], "Equal"),
    "last cast": ("(float[2] x) => (int64[2] y) {y = Cast<to=7>(x)}", [[-2.5, 3]], "Max"),
    "wholly masked row": (GUARDED, [X, MASK], "ReduceMin"),
    "test for the mask": (
        """(float[2,3] x, bool[2,3] m) => (bool[2,3] y) <float c = {-3.4e38}> {
        w = Where(m, c, x)  y = Equal(w, c) }""",
        [X, MASK],
        "Greater",
    ),
    "exp of a mask": (
        """(float[2,3] x, bool[2,3] m) => (float[2,3] y) <float z = {0}, float c = {-3.4e38}> {
        b = Where(m, c, z)  s = Add(x, b)  y = Exp(s) }""",
        [[[1, -104, -2], [100, 0.5, 40]], MASK],
        "Max",
    ),
    "lone erf": ("(float[2,3] x) => (float[2,3] y) {y = Erf(x)}", [X], "Tanh"),
    "gelu": (
        """(float[2,3] x) => (float[2,3] y) <float r = {1.4142135}, float o = {1}, float h = {0.5}>
        { d = Div(x, r)  e = Erf(d)  a = Add(e, o)  m = Mul(x, a)  y = Mul(m, h) }""",
        [X],
        "Tanh",
    ),
    "norm of large values": (
        """(float[1,3] x) => (float[1,3] y) <float[3] w = {1,2,3}, float e = {1e-5},
        int64[1] last = {-1}> { s = Mul(x, x)  v = ReduceMean(s, last)  a = Add(v, e)  r = Sqrt(a)
        n = Div(x, r)  y = Mul(n, w) }""",
        [[[3000, -400, 1]]],
        "RMSNormalization",
    ),
    "empty piece": (
        """(int8[3] x) => (int8[1] a, int8[0] b, int8[2] c) <int64[3] s = {1,0,2}> {
        a, b, c = Split(x, s) }""",
        [[-128, 0, 127]],
        "Split",
    ),
    "negative index": (
        "(float[2,3] x, int64[2,1] i) => (float[2,1] y) {y = GatherElements<axis=1>(x, i)}",
        [X, [[-1], [1]]],
        "Less",
    ),
    "scatter that adds": (
        """(float[2,3] x, int64[2,3] i) => (float[2,3] y) {
        y = ScatterElements<axis=1, reduction="add">(x, i, x) }""",
        [X, [[0, 0, -1], [1, 2, 1]]],
        "ReduceSum",
    ),
    "equal values": (
        "(int64[4] x) => (int64[3] v, int64[3] i) <int64[1] k = {3}> {v, i = TopK(x, k)}",
        [[1, 30001, 1, 1]],
        "ReduceSum",
    ),
    "transposed int64": (
        "(int64[2,3] x) => (int64[3,2] y) {y = Transpose(x)}",
        [[[1, 2, 3], [4, 5, 70001]]],
        "Gather",
    ),
    "five axes of bool": (
        """(bool[3,1] x) => (bool[1,1,1,2,1] y) <int64[1,1,1,2] i = {2,0}> {y = Gather(x, i)}""",
        [[[1], [1], [0]]],
        "Reshape",
    ),
    "indices of five axes": (
        """(bool[2,3] m) => (bool[1,1,1,2] y) <int64[1,1,1,2,2] i = {1,1,1,2}> {
        y = GatherND(m, i) }""",
        [MASK],
        "Reshape",
    ),
    "lone pair": (
        """(float[3] x) => (float[3] y) <float s = {0.5}, uint8 z = {9}> {
        q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, s, z) }""",
        [[0.3, -0.7, 200]],
        "Round",
    ),
    "quantized table": (
        """(int64[2] i) => (float[2] y) <uint8[3] t = {0,7,255}, float s = {0.5}, uint8 z = {9}> {
        q = Gather(t, i)  y = DequantizeLinear(q, s, z) }""",
        [[2, 0]],
        "Mul",
    ),
    "integer product": (
        """(uint8[1,2] x, float t) => (float[1,2] y)
        <int8[2,2] w = {127,-128,127,-100}, float s = {0.0078125}> {
        p = MatMulInteger(x, w)  f = Cast<to=1>(p)  both = Mul(t, s)  y = Mul(f, both) }""",
        [[[255, 250]], 0.25],
        "MatMul",
    ),
    "loop": (
        """(float[2,3] x) => (float[2,3] y) <int64 n = {2}, bool t = {1}> {
        y = Loop(n, t, x) <body = b (int64 i, bool c, float[2,3] v) => (bool d, float[2,3] w) {
            d = Identity(c)  w = Add(v, v) }> }""",
        [X],
        "Add",
    ),
}


def prepared(name):
    text, data, op = MENDED[name]
    model = parse(f"g {text}", 19)
    feeds = {
        value.name: np.array(
            each, onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
        )
        for value, each in zip(model.graph.input, data, strict=True)
    }
    result = opwright.rewrite(model, "qnn", verify=False)
    assert op in op_types(result)
    reference = onnx.reference.ReferenceEvaluator(model).run(None, feeds)
    return result, feeds, list(map(np.asarray, reference))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", MENDED)
def test_what_is_mended_means_the_same(name):
    result, feeds, expected = prepared(name)
    assert_same(run_stock(result, feeds), expected, 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", MENDED)
def test_what_is_mended_matches_on_the_simulator(name):
    result, feeds, expected = prepared(name)
    assert_same(process_of("qnn").load(result.model)(feeds), expected, 4e-3)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (FILL.format("float", "-inf"), "beyond 65,504 reaches this output"),
        (FILL.format("float", "-1e9"), "beyond 65,504 reaches this output"),
        (FILL.format("int64", 2**40), "computes int64 in 32 bits"),
        (FILL.format("double", 1), "float64"),
        ("(float[2] x) => (float[2] y) <float c = {1e6}> {y = Pow(c, x)}", "needs a constant"),
        ("(bool[2] m) => (float[2] y) {f = Cast<to=1>(m)  y = Log(f)}", "of a mask's zeros"),
        ("(float[n] x) => (float[n] y) {y = Relu(x)}", "--static --shape x="),
        ("(float[3] x) => (int64[1,n] y) {y = NonZero(x)}", "NonZero"),
    ],
)
def test_what_would_differ_is_refused(text, reason):
    with pytest.raises(IllegalModelError, match=reason):
        opwright.rewrite(parse(f"g {text}"), "qnn", verify=False)


def test_a_mask_that_ends_in_a_softmax_is_left_alone():
    model = parse("""g (float[2,3] x, bool[2,3] m) => (float[2,3] y) <float c = {-3.4e38}> {
        w = Where(m, c, x)  y = Softmax(w) }""")
    assert op_types(opwright.rewrite(model, "qnn", verify=False)) == ["Where", "Softmax"]


def test_a_table_with_gelu_and_no_erf_gets_one_node(tmp_path):
    (path := tmp_path / "quick.toml").write_text('format = 1\nextends = "qnn"\n[ops]\nGelu = true')
    model, feeds = parse(f"g {MENDED['gelu'][0]}"), {"x": np.array(X, np.float32)}
    result = opwright.rewrite(model, path, verify=False)
    assert op_types(result) == ["Gelu"]
    assert_same(run_stock(result, feeds), run_stock(model, feeds), 1e-6)

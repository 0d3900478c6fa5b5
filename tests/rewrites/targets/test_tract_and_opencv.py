"""The lowerings that these two call for: on onnxruntime always, and on each itself when slow."""

import numpy as np
import onnx
import pytest

import opwright
from opwright.models.errors import IllegalModelError
from opwright.tools.targets.environments import process_of
from tests.rewrites.targets.described import npu
from tests.support import assert_same, run_stock

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] five = {5},
    int64[1] last = {-1}, int64[1] end = {9223372036854775807}, int64 first = {0}, int64 step = {1},
    float half = {0.5}, float[4,2] weights = {1, 2, 3, 4, 5, 6, 7, 8}>"""
SIZE = "shape = Shape(x) n = Slice(shape, zero, one) "
POSITIONS = SIZE + "count = Squeeze(n) places = Range(first, count, step) "
# The rows whose first element is over 0.5, of which one of the inputs has none.
CHOSEN = """column = Gather<axis = 1>(x, first) is_chosen = Greater(column, half)
    found = NonZero(is_chosen) at = Squeeze(found, zero) rows = Gather(x, at) """
IMAGE = SIZE + "axes = Constant<value = int64[2] {0, 1}>() image = Unsqueeze(x, axes) "
FLOATS, INTEGERS = "float[?,?]", "int64[?]"


def resized(attributes):
    sizes = "m = Add(n, two) sizes = Concat<axis = 0>(one, one, m, five)"
    body = f'{IMAGE} {sizes} y = Resize<{attributes}>(image, "", "", sizes)'
    return "tract", "resize-as-gather", "float[?,?,?,?]", body


def padded(mode):
    pads = "m = Div(n, five) pads = Concat<axis = 0>(m, one, m, two)"
    return (
        "tract",
        "pad-by-computed-amounts",
        FLOATS,
        f'{SIZE} {pads} y = Pad<mode = "{mode}">(x, pads)',
    )


# The target, the rule that it calls for, the type of y, and the nodes from x and k to y.
MODELS = [
    ("tract", "clamp-slice", FLOATS, "y = Slice(x, two, five)"),
    ("tract", "clamp-slice", FLOATS, "y = Slice(x, five, two)"),
    ("tract", "clamp-slice", FLOATS, SIZE + "m = Sub(n, five) y = Slice(x, m, end)"),
    ("tract", "slice-as-gather", FLOATS, "y = Slice(x, k, five)"),
    ("tract", "slice-as-gather", FLOATS, "y = Slice(x, one, end, zero, two)"),
    ("tract", "slice-as-gather", FLOATS, "y = Slice(x, five, k, zero, last)"),
    (
        "tract",
        "expand-as-gather",
        "float[?,?,?]",
        "m = Abs(k) s = Concat<axis = 0>(m, one, one) y = Expand(x, s)",
    ),
    ("tract", "expand-as-gather", "float[?]", "m = Abs(k) y = ConstantOfShape(m)"),
    ("tract", "tile-as-gather", FLOATS, "m = Abs(k) s = Concat<axis = 0>(m, two) y = Tile(x, s)"),
    (
        "tract",
        "reshape-as-gather",
        FLOATS,
        "m = Abs(k) s = Concat<axis = 0>(last, m) y = Reshape(x, s)",
    ),
    (
        "tract",
        "restate-reshape",
        FLOATS,
        SIZE + "a = Cast<to = 6>(shape) b = Cast<to = 7>(a) c = Relu(x) y = Reshape(c, b)",
    ),
    ("tract", "sizes-as-integers", INTEGERS, "y = Shape(x)"),
    ("tract", "sizes-as-integers", "bool[?]", SIZE + "y = Equal(n, one)"),
    (
        "tract",
        "sizes-as-integers",
        INTEGERS,
        SIZE + "a = Mod(n, five) b = Sub(five, a) y = Mod(b, five)",
    ),
    ("tract", "measure-after-computing", INTEGERS, CHOSEN + "y = Shape(rows)"),
    (
        "tract",
        "share-sizes",
        FLOATS,
        "a = Slice(x, k, end) b = Slice(x, k, end) y = Concat<axis = 1>(a, b)",
    ),
    (
        "tract",
        "hide-positions",
        "bool[?,?]",
        POSITIONS
        + """a = Unsqueeze(places, one) causal = Less(places, a)
        b = Gather<axis = 1>(x, first) c = Less(b, half) y = And(causal, c)""",
    ),
    (
        "tract",
        "range-of-a-size",
        "float[?]",
        SIZE
        + """count = Squeeze(n) limit = Cast<to = 1>(count)
        a = Cast<to = 1>(first) b = Cast<to = 1>(step) y = Range(a, limit, b)""",
    ),
    (
        "tract",
        "sum-digit-by-digit",
        INTEGERS,
        """big = Constant<value = int64[2] {-35184372088831, 8589934593}>()
        a = Mul(big, k) y = ReduceSum(a)""",
    ),
    (
        "tract",
        "product-as-sum",
        INTEGERS,
        "a = Cast<to = 7>(weights) b = Concat<axis = 0>(k, five) y = MatMul(a, b)",
    ),
    (
        "tract",
        "keep-an-infinite-maximum",
        "bool[?,?]",
        """a = Sub(x, x) b = Log(a) c = ReduceMax<axes = [1]>(b) y = IsInf(c)""",
    ),
    (
        "tract",
        "fix-size-by-weights",
        FLOATS,
        """a = Slice(x, zero, five, one) s = Shape(a) b = Max(s, one) c = Reshape(a, b)
        y = Gemm(c, weights)""",
    ),
    *map(padded, ("constant", "edge", "reflect")),
    resized(
        'mode = "nearest", coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'
    ),
    resized('mode = "linear", coordinate_transformation_mode = "align_corners"'),
    resized('mode = "cubic"'),
    ("opencv", "never-run-empty", FLOATS, CHOSEN + "y = MatMul(rows, weights)"),
    ("opencv", "never-run-empty", FLOATS, CHOSEN + "y = Softmax<axis = 0>(rows)"),
    (
        "opencv",
        "hide-from-fusion",
        FLOATS,
        "a = Constant<value = float {500}>() b = Mul(x, a) y = LogSoftmax(b)",
    ),
    (
        "opencv",
        "wrap-before-casting",
        "int8[?]",
        "a = Constant<value = int64 {150}>() b = Mul(k, a) y = Cast<to = 3>(b)",
    ),
    (
        "opencv",
        "scatter-into-a-longer-axis",
        FLOATS,
        """a = Less(x, half) b = Cast<to = 7>(a) c = Neg(b)
        d = Transpose(weights) y = ScatterElements<reduction = "add">(d, c, x)""",
    ),
    *(
        (target, rule, FLOATS, body)
        for target in ("tract", "opencv")
        for rule, body in [
            ("never-run-empty", CHOSEN + "y = ReduceSum(rows, zero)"),
            ("index-from-the-front", "at = Unsqueeze(k, zero) y = GatherND(weights, at)"),
        ]
    ),
]
EVERY_MODEL = pytest.mark.parametrize(
    ("target", "rule", "result", "body"), MODELS, ids=[f"{each[0]}-{each[1]}" for each in MODELS]
)


def model_of(result, body):
    header = '<ir_version: 8, opset_import: ["": 17]>'
    text = f"{header} g (float[n,4] x, int64[1] k) => ({result} y) {CONSTANTS} {{ {body} }}"
    return onnx.parser.parse_model(text)


def assert_runs_the_same(run, model):
    random = np.random.default_rng(0)
    for rows, top, k in ((7, 1, 2), (1, 0.5, -1), (3, 1, -4), (10, 1, 1)):
        feeds = {"x": random.uniform(0, top, (rows, 4)).astype(np.float32), "k": np.array([k])}
        assert_same(run(feeds), run_stock(model, feeds), 1e-4)


@EVERY_MODEL
def test_lowering_keeps_the_result(target, rule, result, body):
    model = model_of(result, body)
    rewritten = opwright.rewrite(model, target, verify=False)
    assert rule in {change.rule for change in rewritten.report.changes}
    proto = rewritten.to_proto()
    assert opwright.check(proto, target)
    assert_runs_the_same(lambda feeds: run_stock(proto, feeds), model)


@pytest.mark.slow
@EVERY_MODEL
def test_lowering_runs_on_the_target(target, rule, result, body):
    model = model_of(result, body)
    proto = opwright.rewrite(model, target, verify=False).to_proto()
    assert_runs_the_same(process_of(target).load(proto), model)


@pytest.mark.slow
def test_default_zeros_are_float32_on_tract():
    model = model_of(FLOATS, SIZE + "a = ConstantOfShape(shape) y = MatMul(a, weights)")
    proto = opwright.rewrite(model, "tract", verify=False).to_proto()
    assert_runs_the_same(process_of("tract").load(proto), model)


def test_any_table_may_call_for_a_gather(tmp_path):
    target = npu(tmp_path, Slice='{ constant_inputs = ["starts"] }')
    model = model_of(FLOATS, "y = Slice(x, k, five)")
    rewritten = opwright.rewrite(model, target, verify=False)
    assert "slice-as-gather" in {change.rule for change in rewritten.report.changes}
    assert_runs_the_same(lambda feeds: run_stock(rewritten.to_proto(), feeds), model)


def test_what_tract_lacks_is_refused():
    with pytest.raises(IllegalModelError, match=r"Unique.*tract has no kernel"):
        opwright.rewrite(model_of(INTEGERS, "y = Unique(k)"), "tract")

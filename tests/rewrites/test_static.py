import numpy as np
import onnx
import pytest

import opwright
from opwright.models.errors import InputError
from tests.support import CASES, assert_same, cli, data_sets, op_types, parse, run_stock

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def made_static(model, **feeds):
    shapes = {name: array.shape for name, array in feeds.items()}
    result = opwright.rewrite(model, static=True, shapes=shapes)
    onnx.checker.check_model(result.to_proto(), full_check=True)
    expected = run_stock(model, feeds)
    assert_same(run_stock(result, feeds), expected)
    assert [each.shape for each in result.model.graph.outputs] == [each.shape for each in expected]
    return result


def with_weights(model, **weights):
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    return model


def test_a_tensor_split_on_a_dynamic_axis_becomes_one_split():
    (case,) = CASES.glob("*/torch_aten_tensor_split_sections_uneven_dynamic")
    for feeds, expected in data_sets(case):
        shapes = {name: array.shape for name, array in feeds.items()}
        result = opwright.rewrite(case / "model.onnx", static=True, shapes=shapes)
        assert op_types(result) == ["Split"]
        assert_same(run_stock(result, feeds), expected)


@pytest.mark.parametrize(("second_start", "ops"), [("half", ["Split"]), ("one", ["Slice"] * 2)])
def test_slices_become_a_split_only_if_they_cover_the_axis_once(second_start, ops):
    model = parse(f"""g (float[2,n] x) => (float[2,a] y, float[2,b] z)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}> {{
        n = Shape<start=1>(x)  half = Div(n, two)
        y = Slice(x, zero, half, one)  z = Slice(x, {second_start}, n, one) }}""")
    assert op_types(made_static(model, x=floats(2, 7))) == ops


def test_a_branch_on_a_size_is_decided():
    model = parse("""g (float[n] x) => (float[n] y) <int64 three = {3}> {
        n = Size(x)  long = Greater(n, three)
        y = If(long) <then_branch = t () => (float[n] a) {
                s = Shape(x)  f = Cast<to=1>(s)  l = Log(f)  a = Mul(x, l) },
            else_branch = e () => (float[n] b) { b = Neg(x) }> }""")
    assert op_types(made_static(model, x=floats(5))) == ["Mul"]
    assert op_types(made_static(model, x=floats(2))) == ["Neg"]


def test_arithmetic_inside_a_branch_is_folded():
    model = parse("""g (float[n,m] x, bool c) => (float[k] y) {
        y = If(c) <then_branch = t () => (float[k] a) {
                s = Shape(x)  p = ReduceProd(s)  a = Reshape(x, p) },
            else_branch = e () => (float[k] b) <int64[1] all = {-1}> { b = Reshape(x, all) }> }""")
    result = made_static(model, x=floats(2, 3), c=np.array(True))
    assert op_types(result) == ["If", "Reshape", "Reshape"]


def test_a_position_table_is_resized_once():
    model = parse("""g (float[1,8,h,w] x) => (float[1,8,h,w] y)
        <int64[1] first = {1}, int64[1] end = {9999}, int64[4] grid = {1,30,30,8},
         int64[1] zero = {0}> {
        patches = Slice(table, first, end)  token = Slice(table, zero, first)
        square = Reshape(patches, grid)  planes = Transpose<perm=[0,3,1,2]>(square)
        sizes = Shape(x)  resized = Resize<mode="cubic">(planes, , , sizes)
        mean = ReduceMean(token)  shifted = Add(resized, mean)  y = Add(x, shifted) }""")
    result = made_static(with_weights(model, table=floats(901, 8)), x=floats(1, 8, 40, 40))
    assert op_types(result) == ["Add"]
    assert not result.model.graph.initializers


def test_large_constants_and_packed_weights_stay_small():
    model = parse("""g (float[n,32] x) => (float[n,32] y) <float one = {1}, float scale = {0.5}> {
        s = Shape(x)  ones = Expand(one, s)  a = Add(x, ones)
        first = DequantizeLinear(w, scale)  second = Cast<to=1>(w)
        b = Gemm(a, first)  y = MatMul(b, second) }""")
    model = with_weights(model, w=RANDOM.integers(-9, 9, (32, 32), np.int8))
    result = opwright.rewrite(model, static=True, shapes={"n": 1000})
    assert op_types(result) == ["Expand", "Add", "DequantizeLinear", "Cast", "Gemm", "MatMul"]
    assert result.to_proto().ByteSize() < 3000


def test_random_numbers_are_not_folded():
    model = parse("""g (float[n] x) => (float[n] y) {
        s = Shape(x)  z = ConstantOfShape(s)  r = RandomUniformLike(z)  y = Add(x, r) }""")
    result = opwright.rewrite(model, static=True, shapes={"n": 3}, verify=False)
    assert op_types(result) == ["RandomUniformLike", "Add"]


CACHED = """g (float[batch,past] a, float[batch,new] b, float[batch,"past + new"] c, float[?,2] d)
    => (float[batch,total] y) { joined = Concat<axis=1>(a, b)  y = Add(joined, c) }"""


def test_one_pin_serves_every_axis_that_follows_from_it():
    shapes = {"a": (2, 3), "new": 4, "d": (1, 2)}
    graph = opwright.rewrite(parse(CACHED), static=True, shapes=shapes).model.graph
    assert [each.shape for each in graph.inputs] == [(2, 3), (2, 4), (2, 7), (1, 2)]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": (2, 3), "c": (2, 7)}, "add --shape new=N --shape d=N,2$"),
        ({"a": (2, 3), "batch": 4}, "'batch' is pinned to both 2 and 4"),
        ({"e": 1}, "'e' is neither an input nor"),
        ({"d": (1, 3)}, "the input 'd' has shape"),
        ({"past": -1}, "cannot be negative"),
    ],
)
def test_missing_and_wrong_pins_are_named(shapes, message):
    with pytest.raises(InputError, match=message):
        opwright.rewrite(parse(CACHED), static=True, shapes=shapes)


def test_the_command(tmp_path):
    onnx.save(parse("g (float[n] x) => (int64[1] y) { y = Shape(x) }"), tmp_path / "in.onnx")
    done = cli("rewrite", "in.onnx", "-o", "out.onnx", "--static", "--shape", "x=5", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert op_types(tmp_path / "out.onnx") == []
    assert_same(run_stock(tmp_path / "out.onnx", {"x": floats(5)}), [np.array([5])])

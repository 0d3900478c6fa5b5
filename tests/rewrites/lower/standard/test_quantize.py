"""Quantized standard ops, for targets that take few of them."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import opwright
from opwright.models.errors import IllegalModelError
from tests.rewrites.lower.quantized_nodes import (
    assert_within_a_step,
    grid,
    integers,
    run_unoptimised,
    weights,
)
from tests.rewrites.lower.single_node import Stored, normal, single_node
from tests.support import assert_same, op_types, parse, run_stock

FLOAT_OPS = """Add Cast Clip Conv Div Floor Gather Greater MatMul Max Min Mul Neg ReduceMax
    ReduceMin Reshape Round Sub Unsqueeze Where""".split()
either_type = pytest.mark.parametrize("dtype", [np.uint8, np.int8])


@pytest.fixture
def rewrite_for(tmp_path):
    """For a target with the float ops and these further lines."""

    def rewrite(model, *lines):
        path = tmp_path / "small.toml"
        path.write_text(
            "\n".join(["format = 1\n[ops]", *(f"{op} = true" for op in FLOAT_OPS), *lines])
        )
        return opwright.rewrite(model, path, verify=False).to_proto()

    return rewrite


QDQ = ("QuantizeLinear = true", "DequantizeLinear = true")


@either_type
@pytest.mark.parametrize("lines", [QDQ, ()])
@pytest.mark.parametrize("scales", [(), (6,)])
def test_qlinear_conv(scales, lines, dtype, rewrite_for):
    kernels = [weights(np.int8, 6, 2, 3, 3), grid(np.int8, 0.01, *scales)[0], Stored(np.int8(1))]
    inputs = [integers(dtype, 2, 4, 7, 6), *grid(dtype, 0.1), *kernels, *grid(dtype, 0.3)]
    inputs += [Stored(np.arange(6, dtype=np.int32) * 999)] * len(scales)
    model, feeds = single_node("QLinearConv", inputs, opset=11, group=2, pads=[1, 0, 1, 2])
    proto = rewrite_for(model, *lines)
    assert ("QuantizeLinear" in op_types(proto)) == bool(lines)
    assert_within_a_step(run_unoptimised(proto, feeds), run_stock(model, feeds))


@either_type
@pytest.mark.parametrize("scales", [(), (9,), (2, 1, 9)])
def test_qlinear_matmul(scales, dtype, rewrite_for):
    b = [weights(dtype, *scales[:-2], 7, 9), *grid(dtype, 0.01, *scales)]
    inputs = [integers(dtype, 2, 8, 7), *grid(dtype, 0.1), *b, *grid(dtype, 0.3)]
    model, feeds = single_node("QLinearMatMul", inputs)
    assert_within_a_step(run_unoptimised(rewrite_for(model, *QDQ), feeds), run_stock(model, feeds))


@pytest.mark.parametrize(("depth", "is_stored"), [(7, True), (9000, True), (9000, False)])
@pytest.mark.parametrize("zeros", [None, (), (5,)])
def test_integer_matmul_is_exact_beyond_24_bits(zeros, depth, is_stored, rewrite_for):
    a, b = integers(np.uint8, 3, depth), integers(np.uint8, depth, 5)
    points = [] if zeros is None else [Stored(integers(np.uint8, *each)) for each in ((), zeros)]
    model, feeds = single_node("MatMulInteger", [a, Stored(b) if is_stored else b, *points])
    assert_same(run_stock(rewrite_for(model), feeds), run_stock(model, feeds))


@pytest.mark.parametrize("channels", [2, 600])
def test_integer_conv_is_exact_beyond_24_bits(channels, rewrite_for):
    x, kernels = integers(np.uint8, 1, 2 * channels, 4, 4), integers(np.uint8, 4, channels, 3, 3)
    inputs = [x, Stored(kernels), np.array(3, np.uint8), Stored(np.uint8(250))]
    model, feeds = single_node("ConvInteger", inputs, group=2, pads=[1, 1, 0, 1])
    assert_same(run_stock(rewrite_for(model), feeds), run_stock(model, feeds))


@pytest.mark.parametrize("x", [normal(9, 99), abs(normal(99)), -abs(normal(99)), 0 * normal(3)])
def test_dynamic_quantization(x, rewrite_for):
    model, feeds = single_node("DynamicQuantizeLinear", [x], 3)
    assert_same(run_stock(rewrite_for(model), feeds), run_stock(model, feeds))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
@pytest.mark.parametrize(
    ("scales", "attributes"), [((), {}), ((4,), {"axis": 0}), ((4, 3), {"block_size": 32})]
)
def test_quantize_as_arithmetic(scales, attributes, dtype, rewrite_for):
    inputs = [normal(4, 96), *grid(dtype, 0.01, *scales)]
    model, feeds = single_node("QuantizeLinear", inputs, 1, 21, False, **attributes)
    assert_same(run_stock(rewrite_for(model), feeds), run_stock(model, feeds))


def pair(dtype, zero, is_flattened):
    text = f"""g (float[4, 64] x) => (float[4, 64] y)
        <float s = {{0.01}}, {dtype} z = {{{zero}}}> {{
        q = QuantizeLinear(x, s, z)
        {"flat = Flatten(q)" * is_flattened}
        y = DequantizeLinear({"flat" if is_flattened else "q"}, s, z) }}"""
    return parse(text, 21 if "16" in dtype else 13)


def zero_points(result):
    nodes = [node for node in result.model.graph if node.op_type.endswith("uantizeLinear")]
    return [ir.convenience.get_const_tensor(node.inputs[2]).numpy() for node in nodes]


@pytest.mark.parametrize("is_flattened", [False, True])
@pytest.mark.parametrize(
    ("dtype", "zero", "stays_quantized"),
    [
        ("int8", 0, True),
        ("uint8", 128, True),
        ("int8", -128, False),
        ("uint8", 3, False),
    ],
)
def test_pairs_for_a_symmetric_target(dtype, zero, stays_quantized, is_flattened):
    model, feeds = pair(dtype, zero, is_flattened), {"x": normal(4, 64)}
    result = opwright.rewrite(model, "tensorrt")
    assert [(each.dtype, each) for each in zero_points(result)] == [
        (np.int8, 0)
    ] * 2 * stays_quantized
    assert any("no exact form" in each for each in result.report.warnings) != stays_quantized
    assert_same(run_stock(result, feeds), run_stock(model, feeds))


@pytest.mark.parametrize(
    ("codes", "zeros", "stays_quantized"),
    [
        ([[0, 255], [9, 1]], [128, 128], True),
        ([[0, 130], [99, 255]], [3, 200], True),
        ([[0, 255], [0, 1]], [3, 3], False),
    ],
)
def test_weights_for_a_symmetric_target(codes, zeros, stays_quantized):
    inputs = [Stored(np.uint8(codes)), grid(np.uint8, 0.1, 2)[0], Stored(np.uint8(zeros))]
    model, feeds = single_node("DequantizeLinear", inputs, axis=0)
    model.graph.node[0].output[0] = "w"
    model.graph.node.extend(parse("g () => () { out0 = Mul(x, w) }").graph.node)
    model.graph.input.extend(parse("g (float[2] x) => () {}").graph.input)
    result, feeds = opwright.rewrite(model, "tensorrt"), {"x": normal(2)}
    assert ("DequantizeLinear" in op_types(result)) == stays_quantized
    assert not any(each.any() for each in zero_points(result))
    assert_same(run_stock(result, feeds), run_stock(model, feeds))


def test_a_sixteen_bit_pair():
    model, feeds = pair("uint16", 9, is_flattened=False), {"x": normal(4, 64)}
    assert_same(run_stock(opwright.rewrite(model, "tensorrt"), feeds), run_stock(model, feeds))


def test_onnxruntime_does_not_round_the_floats_of_a_former_pair_again():
    model = pair("uint8", 3, is_flattened=False)
    product = parse("g () => () { w = DequantizeLinear(codes, s) \n out = MatMul(y, w) }")
    model.graph.node.extend(product.graph.node)
    model.graph.initializer.append(numpy_helper.from_array(integers(np.int8, 64, 64), "codes"))
    model.graph.output[0].name, feeds = "out", {"x": normal(4, 64)}
    result = opwright.rewrite(model, "tensorrt")
    assert_same(run_stock(result, feeds), run_unoptimised(model, feeds), 2e-5)


def test_integers_that_are_no_part_of_a_pair():
    model = parse("""g (float[4] x, int64[4] i) => (int8[4] q, float[4] y)
        <float s = {0.01}, int8 z = {3}, int8[3] table = {-128, 5, 127}> {
        q = QuantizeLinear(x, s, z)
        rows = Gather(table, i)
        y = DequantizeLinear(rows, s, z) }""")
    result = opwright.rewrite(model, "tensorrt")
    feeds = {"x": normal(4), "i": np.array([2, 0, 1, 0])}
    assert not any(each.any() for each in zero_points(result))
    assert_same(run_stock(result, feeds), run_stock(model, feeds))


def test_an_integer_output_that_the_target_cannot_make_is_refused():
    inputs = [normal(4), Stored(np.float32(1)), Stored(np.int16(3))]
    model, _ = single_node("QuantizeLinear", inputs, opset=21)
    with pytest.raises(IllegalModelError, match="int16"):
        opwright.rewrite(model, "tensorrt")

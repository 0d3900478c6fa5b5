"""The form in which a fused file holds its decompositions."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import opwright
from opwright.ops.body_names import kernel_names
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from tests.support import (
    assert_same,
    kernels_that_ran,
    op_types,
    parse,
    run_stock,
    run_with_kernels,
)

FILLS = """g (float[n] x, int8[n] i, bool[n] m) => (float[n] y, float[n] z, int8[n] j)
    <float v = {3}, int8 w = {5}> { y = Where(m, v, x)  z = Where(m, x, v)  j = Where(m, w, i) }"""
FEEDS = {"x": np.float32([1, 2]), "i": np.int8([1, 2]), "m": np.array([True, False])}


def fused(model):
    return opwright.rewrite(model, fuse=True, verify=False).to_proto()


@pytest.mark.parametrize("ir_version", [4, 7, 9])
def test_each_body_has_its_own_name_and_the_ir_version_stays(ir_version, tmp_path):
    model = parse(FILLS, 9, ir_version)
    result = fused(model)
    onnx.checker.check_model(result)
    assert result.ir_version == ir_version
    assert [each.name for each in result.functions] == [f"MaskedFill__{n}" for n in (1, 2, 3)]
    assert not any(each.overload for each in (*result.functions, *result.graph.node))
    assert kernels_that_ran(result, FEEDS, tmp_path) == ["MaskedFill"] * 3
    assert_same(run_stock(result, FEEDS), run_stock(model, FEEDS))
    assert fused(result) == result


def test_a_body_avoids_the_kernels_that_old_releases_lack():
    body = ir.from_proto(fused(parse(FILLS)).functions[2])
    (where,) = (node for node in body if node.op_type == "Where")
    assert where.inputs[2].producer().attributes.get_int("to") == onnx.TensorProto.INT32


def test_a_node_inside_a_function_gets_a_body_too():
    text = """g (float[n] x, bool[n] m) => (float[n] y) { y = local.Fill(x, m) }
        <domain: "local", opset_import: ["": 18, "opwright": 1]> Fill (x, m) => (y)
        { v = Constant<value_float = 3.0>()  y = opwright.MaskedFill(x, m, v) }"""
    result = fused(parse(text, domains=["local", "opwright"]))
    assert_same(run_stock(result, {"x": FEEDS["x"], "m": FEEDS["m"]}), [np.float32([3, 2])])


def test_of_too_many_bodies_the_least_used_runs_without_its_kernel(tmp_path):
    names = len(kernel_names(TENSOR_SPLIT)) - 1
    counts = [1, *range(2, names + 2), *range(2, names + 2)]
    results = [[f"y{call}_{index}" for index in range(n)] for call, n in enumerate(counts)]
    nodes = [
        f"n{call} = Constant<value_int = {len(each)}>()"
        f"  {', '.join(each)} = opwright.TensorSplit(x{call}, n{call})"
        for call, each in enumerate(results)
    ]
    feeds = {f"x{call}": np.arange(50, dtype=np.float32) for call in range(len(counts))}
    inputs = ", ".join(f"float[n] {name}" for name in feeds)
    outputs = ", ".join(f"float[?] {name}" for each in results for name in each)
    model = parse(f"g ({inputs}) => ({outputs}) {{ {' '.join(nodes)} }}", domains=["opwright"])
    result = opwright.rewrite(model, fuse=True, verify=False)
    assert op_types(result).count("TensorSplit") == len(counts)
    assert kernels_that_ran(result, feeds, tmp_path).count("TensorSplit") == len(counts) - 1
    (declined,) = result.report.declined
    assert "runs without its kernel" in declined.reason
    expected = [piece for n in counts for piece in np.array_split(feeds["x0"], n)]
    for run in (run_with_kernels, run_stock):
        assert_same(run(result, feeds), expected)


def test_a_node_of_onnxruntimes_own_stays_in_a_body_and_is_lowered_elsewhere():
    opwright.define_op(
        "Swish",
        domain="contrib_body",
        inputs={"x": np.float32},
        outputs={"y": np.float32},
        reference=lambda x: x / (1 + np.exp(-1.702 * x)),
        decompose=lambda g, x: g.emit("com.microsoft", "QuickGelu", [x], [], 1)[0],
        cpu=lambda ctx, x: None,
    )
    text = "g (float[n] x) => (float[n] y) { y = contrib_body.Swish(x) }"
    model, feeds = parse(text, domains=["contrib_body"]), {"x": FEEDS["x"]}
    result, portable = fused(model), opwright.rewrite(model).to_proto()
    onnx.checker.check_model(result)
    assert [node.op_type for node in result.functions[0].node] == ["QuickGelu"]
    assert not any(node.domain for node in portable.graph.node)
    assert_same(run_stock(result, feeds), run_stock(portable, feeds), 1e-6)

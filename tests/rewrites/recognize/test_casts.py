import numpy as np
import onnx
import pytest

import opwright
from tests.support import assert_same, parse, run_stock


@pytest.mark.parametrize(
    ("values", "through"),
    [
        (np.array([True, False]), np.float64),
        (np.float16([0.1, np.inf]), np.float32),
        (np.int16([-300, 7]), np.int64),
        (np.int64([2**53 + 1, 1]), np.float64),
        (np.float32([0.1, 3]), np.float16),
    ],
)
def test_a_subgraph_reads_a_value_that_was_cast_there_and_back(values, through):
    own, wide = map(onnx.helper.np_dtype_to_tensor_dtype, (values.dtype, np.dtype(through)))
    name = onnx.TensorProto.DataType.Name(own).lower()
    model = parse(f"""g (bool c, {name}[2] x) => ({name}[4] y) {{
        there = Cast<to={wide}>(x)  back = Cast<to={own}>(there)
        y = If<then_branch = t () => ({name}[4] t) {{ t = Concat<axis=0>(back, x) }},
               else_branch = e () => ({name}[4] e) {{ e = Concat<axis=0>(x, x) }}>(c) }}""")
    expected = np.concatenate([values.astype(through).astype(values.dtype), values])
    assert_same(run_stock(opwright.rewrite(model), {"c": np.array(True), "x": values}), [expected])


def test_the_value_may_reach_the_subgraph_from_a_function():
    text = """g (bool c, bool[2] x) => (bool[2] y) { back = local.trip(x)
        y = If<then_branch = t () => (bool[2] t) { t = Not(back) },
               else_branch = e () => (bool[2] e) { e = Not(x) }>(c) }
        <domain: "local", opset_import: ["": 18]>
        trip (x) => (y) { there = Cast<to=1>(x)  y = Cast<to=9>(there) }"""
    result, x = opwright.rewrite(parse(text, domains=["local"])), np.array([True, False])
    assert_same(run_stock(result, {"c": np.array(True), "x": x}), [~x])

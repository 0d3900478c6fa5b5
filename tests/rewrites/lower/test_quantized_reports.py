"""Models that users reported, against the outputs that were saved with them."""

import onnx
import pytest

import opwright
from tests.rewrites.lower.single_node import run_openvino
from tests.support import CASES, assert_same, data_sets, run_stock

NAMES = """qdq_asymmetric_int32_bias qoperator_contrib_cnn quantized_mixture_of_experts
    saved_optimised_fused_conv""".split()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "target", ["portable", "tensorrt", pytest.param("openvino", marks=pytest.mark.slow)]
)
def test_is_mended_and_matches(target, name):
    case = CASES / "reports" / name
    assert opwright.check(case / "model.onnx", "cpu")
    proto = opwright.rewrite(case / "model.onnx", target).to_proto()
    onnx.checker.check_model(proto, full_check=True)
    assert not any(node.domain for node in proto.graph.node)
    assert opwright.check(proto, target)
    run = run_openvino if target == "openvino" else run_stock
    for feeds, expected in data_sets(case):
        assert_same(run(proto, feeds), expected, 1e-5)


def test_a_symmetric_target_gets_neither_zero_points_nor_int32_biases():
    result = opwright.rewrite(CASES / "reports/qdq_asymmetric_int32_bias/model.onnx", "tensorrt")
    kept = [node for node in result.model.graph if node.op_type.endswith("uantizeLinear")]
    assert [node.inputs[0].name for node in kept] == [f"w{each}_quantized" for each in (1, 2)]
    assert "no exact form of this QDQ pair" in result.report.warnings[0]

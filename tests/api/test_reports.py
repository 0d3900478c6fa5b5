"""The faults that users report, against the outputs that they expected."""

import onnx
import pytest

import opwright
from tests.api.test_cases import assert_matches
from tests.hosts.releases import RELEASES, run_on
from tests.rewrites.lower.single_node import run_openvino
from tests.rewrites.targets.described import npu
from tests.support import CASES, op_types, run_stock

REPORTS = CASES / "reports"
FLAWED = [
    CASES / "invalid/fp16_stale_cast",
    REPORTS / "concat_mixed_types",
    REPORTS / "fp16_casts_out_of_order",
    REPORTS / "fp16_mask_overflows_to_nan",
    REPORTS / "one_axis_name_for_two_sizes",
]
# How the target differs from one that runs everything, and what shows that the result suits it.
UNSUPPORTED = {
    "argmax_int64_token": (
        {"ArgMax": '["float32", "int32"]'},
        lambda proto: "ReduceMax" in op_types(proto),
    ),
    "attention_nan_guard": ({"without": ["IsNaN"]}, lambda proto: "IsNaN" not in op_types(proto)),
    "ir10_on_older_onnxruntime": (
        {"header": "opsets = [7, 19]\nir_version = 9"},
        lambda proto: (proto.ir_version, proto.opset_import[0].version) == (9, 19),
    ),
    "window_partition_rank6": (
        {"header": "highest_rank = 4"},
        lambda proto: highest_rank(proto) == 4,
    ),
}


def highest_rank(proto):
    values = onnx.shape_inference.infer_shapes(proto, strict_mode=True).graph.value_info
    return max(len(value.type.tensor_type.shape.dim) for value in values)


@pytest.mark.parametrize("case", FLAWED, ids=lambda case: case.name)
def test_a_plain_rewrite_repairs_it(case):
    result = opwright.rewrite(case / "model.onnx")
    assert len(result.report.repairs) == 1
    onnx.checker.check_model(result.to_proto(), full_check=True)
    assert_matches(run_stock, result, case)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_a_small_target_mends_it(name, tmp_path):
    limits, is_mended = UNSUPPORTED[name]
    target, path = npu(tmp_path, **limits), REPORTS / name / "model.onnx"
    assert not opwright.check(path, target)
    proto = opwright.rewrite(path, target).to_proto()
    assert is_mended(proto)
    assert_matches(run_stock, proto, REPORTS / name)


@pytest.mark.slow
@pytest.mark.parametrize("case", FLAWED, ids=lambda case: case.name)
def test_on_openvino(case):
    assert_matches(run_openvino, opwright.rewrite(case / "model.onnx", "openvino").to_proto(), case)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["argmax_int64_token", "ir10_on_older_onnxruntime"])
def test_on_the_oldest_onnxruntime(name, tmp_path):
    def run(model, feeds):
        (outputs,) = run_on(RELEASES[0], [(model, feeds)])
        assert not isinstance(outputs, str), outputs
        return outputs

    target = npu(tmp_path, **UNSUPPORTED[name][0])
    result = opwright.rewrite(REPORTS / name / "model.onnx", target)
    assert_matches(run, result, REPORTS / name)

"""Quantized products against onnxruntime's own kernels, in the spellings of its quantizers."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantType

import opwright
from tests.rewrites.fuse import quantized
from tests.support import assert_same, op_types, run_stock, run_with_kernels
from tests.verification.models import F32, model, normal

slow = pytest.mark.slow


def fused(original, **options):
    return opwright.rewrite(original, fuse=True, verify=False, **options).to_proto()


def reasons(original, **options):
    report = opwright.rewrite(original, fuse=True, verify=False, **options).report
    return " ".join(each.reason for each in report.declined)


def affine(depth=132, columns=141):
    head = f"g (float[N, {depth}] x) => (float[N, {columns}] y)"
    weights = {"w": normal(depth, columns) + F32(0.4), "b": normal(columns)}
    return model(f"{head} {{ p = MatMul(x, w)  y = Add(p, b) }}", **weights)


def relative_error(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("is_optimised", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", [QuantType.QInt8, pytest.param(QuantType.QUInt8, marks=slow)])
def test_every_bit_is_onnxruntimes(kind, per_channel, is_optimised, tmp_path):
    original = quantized.dynamic(affine(), tmp_path, weight_type=kind, per_channel=per_channel)
    original = quantized.optimised(original, tmp_path) if is_optimised else original
    result = fused(original)
    assert op_types(result) == ["IntegerLinear"]
    ties = (np.arange(3 * 132, dtype=F32).reshape(3, 132) % 255 - 100.5) * F32(0.3)
    ties[0, :2] = -101 * F32(0.3), 154 * F32(0.3)
    signed = [normal(rows, 132) * 3 for rows in (1, 2, 7, 32, 255, 256, 1001)]
    for x in (*signed, ties, abs(ties), -abs(ties), ties * 0, ties * F32(1e-30), ties[:0]):
        expected = run_stock(original, {"x": x})
        assert_same(run_with_kernels(result, {"x": x}), expected)
        assert_same(run_stock(result, {"x": x}), expected)


@pytest.mark.parametrize("odd", [np.inf, -np.inf, 3e38])
def test_an_extreme_value_spreads_as_in_onnxruntime(odd, tmp_path):
    original, x = quantized.dynamic(affine(), tmp_path), normal(3, 132)
    x[1, 5] = odd
    assert_same(run_with_kernels(fused(original), {"x": x}), run_stock(original, {"x": x}))


def test_the_reshapes_and_the_split_of_a_packed_projection_go_in(tmp_path):
    text = """g (float[2, 5, 128] x) => (float[2, 5, 128] q, float[2, 5, 32] k, float[2, 5, 32] v) {
        rows = Reshape(x, flat)  p = Gemm(rows, w, b)  whole = Reshape(p, full)
        q, k, v = Split<axis = 2>(whole, sizes) }"""
    sizes = {"flat": [10, 128], "full": [2, 5, 192], "sizes": [128, 32, 32]}
    original = quantized.dynamic(model(text, w=normal(128, 192), b=normal(192), **sizes), tmp_path)
    result, feeds = fused(original), {"x": normal(2, 5, 128)}
    assert op_types(result) == ["IntegerLinear"]
    assert_same(run_with_kernels(result, feeds), run_stock(original, feeds))


def by_hand(weights, product="MatMulInteger(q, w, z)", scale=F32(1)):  # noqa: B008
    depth, columns = weights.shape
    text = f"""g (float[N, {depth}] x) => (float[N, {columns}] y) {{
        q, s, z = DynamicQuantizeLinear(x)  p = {product}  f = Cast<to = 1>(p)
        k = Mul(scale, s)  m = Mul(k, f)  y = Add(m, b) }}"""
    return model(text, w=weights, scale=scale, b=np.zeros(columns, F32))


def test_the_largest_bytes_do_not_saturate():
    weights = np.tile(np.int8([127, -128]), (256, 32))
    (actual,) = run_with_kernels(fused(by_hand(weights)), {"x": np.full((9, 256), 255, F32)})
    assert_same([actual], [np.tile(F32([127, -128]) * 255 * 256, (9, 32))])


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((130, 128), {}, "not a multiple of 4"),
        ((128, 128), {"product": "MatMulInteger(q, w)"}, "not those of one DynamicQuantizeLinear"),
        ((128, 128), {"scale": np.ones((128, 1), F32)}, "one for each column"),
    ],
)
def test_near_misses_are_left_with_a_reason(shape, options, reason):
    original = by_hand(np.ones(shape, np.int8), **options)
    assert "MatMulInteger" in op_types(fused(original))
    assert reason in reasons(original)


def test_layers_that_share_weights_share_their_panels(tmp_path):
    text = "g (float[N, 128] x) => (float[N, 128] y) { h = MatMul(x, w)  y = MatMul(h, w) }"
    original = quantized.dynamic(model(text, w=normal(128, 128)), tmp_path)
    result, feeds = fused(original), {"x": normal(5, 128)}
    assert op_types(result) == ["IntegerLinear"] * 2
    assert sum(len(each.dims) == 4 for each in result.graph.initializer) == 1
    assert_same(run_stock(result, feeds), run_stock(original, feeds))


@slow
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("kind", [QuantType.QInt8, QuantType.QUInt8])
@pytest.mark.parametrize("product", ["MatMul", "Gemm"])
def test_qdq_pairs(product, kind, per_channel, tmp_path):
    source, feeds = affine(), {"x": normal(40, 132)}
    if product == "Gemm":
        text = "g (float[N, 132] x) => (float[N, 141] y) { y = Gemm<transB = 1>(x, w, b) }"
        source = model(text, w=normal(141, 132), b=normal(141))
    options = {"activation_type": kind, "weight_type": kind, "per_channel": per_channel}
    original = quantized.static(source, tmp_path, feeds, op_types_to_quantize=[product], **options)
    result = opwright.rewrite(original, fuse=True)
    left = ["DequantizeLinear", "IntegerLinear", "QuantizeLinear", "DequantizeLinear"]
    assert op_types(result) == (left if product == "Gemm" else ["IntegerLinear"])
    (expected,) = run_stock(original, feeds)
    for run in (run_with_kernels, run_stock):
        (actual,) = run(result, feeds)
        assert relative_error(actual, expected) < 1e-3
        assert np.mean(actual != expected) < 1e-3  # a rounding may flip


def test_a_pair_between_two_products_goes_into_the_second(tmp_path):
    text = "g (float[N, 128] x) => (float[N, 128] y) { h = MatMul(x, v)  y = MatMul(h, w) }"
    source, feeds = (
        model(text, v=normal(128, 128), w=normal(128, 128, seed=1)),
        {"x": normal(9, 128)},
    )
    original = quantized.static(source, tmp_path, feeds)
    result = fused(original)
    assert op_types(result) == ["IntegerLinear"] * 2
    assert relative_error(run_stock(result, feeds)[0], run_stock(original, feeds)[0]) < 5e-3


@slow
@pytest.mark.parametrize("ops", [["MatMul"], None])
def test_a_qdq_encoder_verifies(ops, tmp_path):
    feeds = quantized.padded_feeds([9, 9], 9)
    original = quantized.static(
        quantized.encoder(tmp_path), tmp_path, feeds, op_types_to_quantize=ops
    )
    result = opwright.rewrite(original, fuse=True)
    assert result.report.verification.status == "verified"
    assert op_types(result).count("IntegerLinear") == 12


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    floats = quantized.encoder(folder)
    return floats, quantized.dynamic(floats, folder, per_channel=True)


@pytest.mark.parametrize("is_optimised", [False, True])
def test_a_layer_is_four_products_two_norms_and_an_attention(encoders, is_optimised, tmp_path):
    result = fused(quantized.optimised(encoders[1], tmp_path) if is_optimised else encoders[1])
    layer = ["IntegerLinear", "MaskedAttention", "IntegerLinear", "Norm"]
    assert op_types(result)[-14:] == [*layer, "IntegerLinear", "IntegerLinear", "Norm"] * 2
    outputs = [len(node.output) for node in result.graph.node if "Integer" in node.op_type]
    assert outputs == [3, 1, 2, 1] * 2


def test_stock_onnxruntime_folds_the_panels_and_finds_each_range_once(encoders, tmp_path):
    saved = quantized.optimised(fused(encoders[1]), tmp_path)
    counts = Counter(op_types(saved))
    assert counts["Flatten"] == counts["MatMulInteger"] == 0
    assert counts["DynamicQuantizeMatMul"] + counts["MatMulIntegerToFloat"] == 8
    assert counts["DynamicQuantizeMatMul"] + counts["DynamicQuantizeLinear"] == 8


def test_packing_needs_leave_to_change_the_ranges(tmp_path):
    original = quantized.dynamic(quantized.encoder(tmp_path, is_classifier=True), tmp_path)
    assert "--ignore-padding leaves them out" in reasons(original)
    assert "CumSum" not in op_types(fused(original))
    assert "CumSum" in op_types(fused(original, ignore_padding=True))


@pytest.mark.parametrize("run", [run_stock, pytest.param(run_with_kernels, marks=slow)])
def test_a_packed_result_is_no_further_from_the_float_model(encoders, run):
    floats, original = encoders
    packed = fused(original, ignore_padding=True)
    feeds = quantized.padded_feeds([40, 31, 9, 2], 40)
    live = feeds["mask"]
    feeds["x"][~live] *= 3
    truth, before = (run_stock(each, feeds)[0][live] for each in (floats, original))
    (after,) = run(packed, feeds)
    assert relative_error(after[live], truth) < relative_error(before, truth)
    assert not after[~live].any()
    feeds["x"][~live] = 0
    assert_same(run(packed, feeds), [after])


@slow
def test_a_fused_file_can_still_be_packed(encoders):
    once = fused(encoders[1], ignore_padding=True)
    twice = opwright.rewrite(fused(encoders[1]), fuse=True, ignore_padding=True)
    feeds = quantized.padded_feeds([12, 5], 12)
    assert_same(run_with_kernels(twice, feeds), run_with_kernels(once, feeds))


def with_defect(result, suffix, change):
    copy = onnx.ModelProto.FromString(result.SerializeToString())
    *_, tensor = (each for each in copy.graph.initializer if suffix in each.name)
    tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), tensor.name))
    return copy


@slow
@pytest.mark.parametrize("ignore_padding", [False, True])
def test_verification_passes_it_and_catches_defects_below_its_noise(encoders, ignore_padding):
    original, options = encoders[1], {"ignore_padding": ignore_padding}
    result = fused(original, **options)
    outcome = opwright.verify(original, result, **options)
    assert outcome, outcome.detail
    assert ("left out of the original's ranges" in outcome.detail) == ignore_padding
    for defect in (("#scales", lambda x: x * F32(1.002)), ("#sums", lambda x: x + 1)):
        wrong = opwright.verify(original, with_defect(result, *defect), **options)
        assert wrong.status == "mismatch", defect[0]


@slow
def test_verification_catches_a_live_row_that_is_not_packed(encoders):
    result = fused(encoders[1], ignore_padding=True)
    # A span now begins at the second live row.
    first_sum = next(each for each in result.graph.node if each.op_type == "CumSum")
    first_sum.attribute.append(onnx.helper.make_attribute("exclusive", 1))
    feeds = quantized.padded_feeds([30, 20], 30)
    assert run_with_kernels(result, feeds)[0][:, 1].all()
    outcome = opwright.verify(encoders[1], result, inputs=[feeds], ignore_padding=True)
    assert outcome.status == "mismatch"

"""Quantized ATen operators against eager PyTorch, on exports made here."""

import io
import platform

import numpy as np
import onnx
import pytest
import torch

import opwright
from opwright.models.errors import IllegalModelError
from opwright.verification.running import open_runner
from tests.support import assert_same, op_types, parse

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="PyTorch rounds otherwise here"),
]
QUANTIZED = [torch.quint8, torch.qint8, torch.qint32]
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 3e9, -3e9, 2147483520, 0, -0.0])


def export(function, feeds, opset=17):
    module = type("Module", (torch.nn.Module,), {"forward": staticmethod(function)})()
    file = io.BytesIO()
    torch.onnx.export(
        module,
        tuple(map(torch.tensor, feeds.values())),
        file,
        dynamo=False,
        input_names=list(feeds),
        opset_version=opset,
        operator_export_type=torch.onnx.OperatorExportTypes.ONNX_ATEN,
    )
    return onnx.load_from_string(file.getvalue())


def assert_matches_eager(function, all_feeds, opset=17):
    model = export(function, all_feeds[0], opset)
    portable, fused = (opwright.rewrite(model, fuse=fuse) for fuse in (False, True))
    assert portable.report.verification.status == "verified"
    assert "QuantizedMaskedFill" in op_types(fused)
    runners = [open_runner(portable.model, False)]
    runners += [open_runner(fused.model, with_kernels) for with_kernels in (False, True)]
    for feeds in all_feeds:
        expected = [each.numpy() for each in function(*map(torch.tensor, feeds.values()))]
        for run in runners:
            assert_same(run(feeds), expected)


def near_ties(random, scale, count):
    ties = ((random.integers(-150, 150, count) + 0.5) * scale).astype(np.float32)
    return np.nextafter(ties, ties + random.integers(-1, 2, count).astype(np.float32))


def parameters(random, dtype):
    limits = torch.iinfo(dtype)
    zero_point = int(random.integers(limits.min, limits.max)) >> int(random.integers(limits.bits))
    return float(random.choice([0.5, 0.05, 0.1, random.random()])), zero_point


def tensor_and_mask(random, scale):
    x = np.concatenate([near_ties(random, scale, 200), SPECIAL])
    return {"x": x, "mask": np.array([[False], [True]])}


@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_run_time_parameters_round_and_saturate_as_in_torch(dtype):
    def function(x, mask, value, scale, zero_point):
        filled = torch.quantize_per_tensor(x, scale, zero_point, dtype).masked_fill(mask, value)
        return filled.int_repr(), filled.dequantize()

    random, all_feeds = np.random.default_rng(0), []
    for special in [None] * 200 + list(SPECIAL):
        scale, zero_point = parameters(random, dtype)
        value = near_ties(random, scale, 1)[0] if special is None else special
        scalars = {"value": value, "scale": np.float32(scale), "zero_point": zero_point}
        all_feeds.append(
            tensor_and_mask(random, scale) | {key: np.array(each) for key, each in scalars.items()}
        )
    assert_matches_eager(function, all_feeds)


@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
@pytest.mark.parametrize(("seed", "opset"), [(0, 9), (1, 13), (2, 20)])
def test_constant_parameters_round_and_saturate_as_in_torch(dtype, seed, opset):
    random = np.random.default_rng(seed)
    scale, zero_point = [(0.5, 3), (0.1, 0), parameters(random, dtype)][seed]
    values = [*near_ties(random, scale, 4).tolist(), -1e9, float("inf"), 7]

    def function(x, mask):
        quantized = torch.quantize_per_tensor(x, scale, zero_point, dtype)
        return tuple(quantized.masked_fill(mask, value).dequantize() for value in values)

    assert_matches_eager(function, [tensor_and_mask(random, scale)], opset)


def test_parameters_follow_the_tensor_through_ops_that_move_it():
    def function(x, mask):
        quantized = torch.quantize_per_tensor(x * 2, 0.1, 3, torch.qint8).clone()
        moved = quantized.masked_fill_(mask, 0.25).transpose(0, 1).reshape(3, 4)
        first, second = moved.masked_fill(mask, -1.05)[1:].chunk(2, 1)
        return first.dequantize().relu(), second.int_repr().masked_fill(mask[:2, :2], 5)

    random = np.random.default_rng(0)
    feeds = {"x": random.standard_normal((3, 4), np.float32), "mask": random.random((3, 4)) < 0.4}
    assert_matches_eager(function, [feeds])


def test_parameters_follow_the_pieces_of_a_split():
    def function(x, mask):
        first, second = torch.quantize_per_tensor(x, 0.1, 3, torch.quint8).tensor_split(2)
        return first.masked_fill(mask, 0.25).dequantize(), second.dequantize()

    x = np.random.default_rng(0).standard_normal((5, 2), np.float32)
    assert_matches_eager(function, [{"x": x, "mask": np.array([True, False])}])


def test_stored_integers_take_the_parameters_that_they_are_given():
    def function(x, mask):
        quantized = torch._make_per_tensor_quantized_tensor(x, 0.5, 3)
        return (quantized.masked_fill(mask, 0.25).dequantize(),)

    x = np.arange(256, dtype=np.uint8)
    assert_matches_eager(function, [{"x": x, "mask": x % 3 == 0}])


@pytest.mark.parametrize(
    ("zero_point", "dtype", "last", "reason"),
    [
        (3, 12, "y = org.pytorch.aten.neg(q)", "not supported on a quantized tensor"),
        (300, 12, "y = org.pytorch.aten.dequantize(q)", "zero point 300 does not fit"),
        (3, 16, "y = org.pytorch.aten.dequantize(q)", "not qint8, quint8 or qint32"),
        (3, 12, "y = org.pytorch.aten.dequantize(raw)", "are not in the model"),
    ],
)
def test_what_cannot_be_proved_is_refused(zero_point, dtype, last, reason):
    model = parse(
        f"""g (float[n] x, int8[n] raw) => (float[n] y)
        <double scale = {{0.5}}, int64 zero = {{{zero_point}}}, int64 dtype = {{{dtype}}}>
        {{ q = org.pytorch.aten.quantize_per_tensor(x, scale, zero, dtype) {last} }}""",
        domains=["org.pytorch.aten"],
    )
    with pytest.raises(IllegalModelError, match=reason):
        opwright.rewrite(model)

import numpy as np
import onnx
import pytest

import opwright
from tests.rewrites.lower.single_node import Stored, lowered, normal, single_node
from tests.support import assert_same, run_stock

WIDTH, BLOCK = 5, 32


def quantised(bits=4, depth=96, zeros=None, **attributes):
    random, blocks = np.random.default_rng(bits), -(-depth // BLOCK)
    points = {
        None: None,
        "packed": Stored(random.integers(0, 256, (WIDTH, -(-blocks * bits // 8)), np.uint8)),
        "float": Stored(normal(WIDTH, blocks)),
    }
    inputs = [
        normal(2, 3, depth),
        Stored(random.integers(0, 256, (WIDTH, blocks, BLOCK * bits // 8), np.uint8)),
        Stored(normal(WIDTH * blocks) / 2**bits),
        points[zeros],
        None,
        Stored(normal(WIDTH)),
    ]
    sizes = {"K": depth, "N": WIDTH, "bits": bits, "block_size": BLOCK}
    return single_node("com.microsoft::MatMulNBits", inputs, **sizes, **attributes)


def weight_type(proto):
    tensors = [each.t for node in proto.graph.node for each in node.attribute]
    return max((*tensors, *proto.graph.initializer), key=lambda t: np.prod(t.dims)).data_type


@pytest.mark.parametrize("depth", [96, 70])
@pytest.mark.parametrize(
    ("bits", "zeros"), [(4, None), (4, "packed"), (4, "float"), (8, "packed"), (2, "packed")]
)
def test_matches_the_kernel(bits, zeros, depth):
    model, feeds = quantised(bits, depth, zeros)
    proto = lowered(model)
    assert weight_type(proto) == (onnx.TensorProto.UINT8 if bits == 8 else onnx.TensorProto.UINT4)
    assert_same(run_stock(proto, feeds), run_stock(model, feeds), 2e-5)


@pytest.mark.parametrize("depth", [96, 70])
def test_eight_bit_activations_stay_where_they_were_asked_for(depth):
    model, feeds = quantised(depth=depth, zeros="packed", accuracy_level=4)
    assert_same(run_stock(lowered(model), feeds), run_stock(model, feeds), 2e-5)


def test_an_opset_without_four_bit_types_stores_eight():
    model, feeds = quantised(depth=1024, zeros="packed")
    proto = lowered(model, opset=17)
    assert weight_type(proto) == (onnx.TensorProto.INT8)
    assert_same(run_stock(proto, feeds), run_stock(model, feeds), 2e-5)


def test_weights_stay_small_where_only_an_older_opset_dequantises_them():
    model, feeds = quantised(depth=1024, opset=28)
    proto = lowered(model)
    assert weight_type(proto) == onnx.TensorProto.UINT4
    assert_same(run_stock(proto, feeds), run_stock(model, feeds), 1e-4)


def test_weights_in_a_data_file(tmp_path):
    model, feeds = quantised(depth=1024)
    expected = run_stock(model, feeds)
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=True, size_threshold=64)
    opwright.rewrite(tmp_path / "in.onnx").save(tmp_path / "out.onnx")
    assert_same(run_stock(tmp_path / "out.onnx", feeds), expected, 1e-4)


@pytest.mark.parametrize(("level", "cost"), [(0, "slower"), (4, "8-bit activations")])
def test_the_report_says_what_the_standard_form_costs(level, cost):
    model, _ = quantised(accuracy_level=level)
    (warning,) = opwright.rewrite(model, verify=False).report.warnings
    assert cost in warning
    assert not opwright.rewrite(model, "cpu", verify=False).report.warnings

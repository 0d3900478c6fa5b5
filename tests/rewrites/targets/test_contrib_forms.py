"""Each form of onnxruntime's ops that OpenVINO or WebGPU is said to run, run there.

Forms that they get wrong must be lowered. The oracle is onnxruntime's CPU provider.
"""

import numpy as np
import pytest

import opwright
from opwright.models.errors import RunError
from opwright.rewrites.targets.runtimes.openvino.contrib import FORMS as OPENVINO_FORMS
from opwright.rewrites.targets.runtimes.webgpu.contrib import FORMS as WEBGPU_FORMS
from opwright.tools.targets.environments import process_of
from tests.rewrites.lower.single_node import Stored, int32, normal
from tests.rewrites.targets.limits import node, stored, weights
from tests.support import assert_same, run_stock

OPENVINO, WEBGPU, BOTH, NEITHER = ["openvino"], ["webgpu"], ["openvino", "webgpu"], []
X, IMAGE, IDS = normal(2, 3, 32), normal(2, 4, 6, 6), int32([[1, 0, 4], [3, 3, 2]])
KEYS, HEADS = int32([[1, 1, 1], [1, 1, 0]]), {"num_heads": 2}
PROJECTION = X * 0.3, weights(32, 96), weights(96)
TABLES, GRID = (weights(9, 8), weights(9, 8)), (stored(0.1, np.float32), stored(3, np.uint8))
BLOCKS = {"K": 32, "N": 5, "bits": 4, "block_size": 16}


def octets(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def contrib(op, *inputs, **attributes):
    is_in_onnx = op == "SimplifiedLayerNormalization"
    return node(op if is_in_onnx else f"com.microsoft::{op}", *inputs, opset=21, **attributes)


def grouped(new, old, is_growing=True, **attributes):
    cache = [normal(1, 2, old, 16) for _ in "kv"]
    lengths = int32([new + old - 1]), int32(new + old)
    inputs = normal(1, new, 128), None, None, *cache, *lengths, *TABLES
    heads = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    model, feeds = contrib("GroupQueryAttention", *inputs, outputs=3, **heads, **attributes)
    for value in model.graph.input[1:3] if is_growing else ():
        value.type.tensor_type.shape.dim[2].dim_param = "past"
    return model, feeds


def convolution(*more, **attributes):
    return contrib("FusedConv", IMAGE, weights(6, 4, 3, 3), weights(6), *more, **attributes)


def four_bits(zeros):
    return contrib("MatMulNBits", X, Stored(octets(5, 2, 8)), weights(5, 2), zeros, **BLOCKS)


# Each with the targets that keep it.
CASES = {
    "Gelu": (contrib("Gelu", X), BOTH),
    "BiasGelu": (contrib("BiasGelu", X, weights(32)), BOTH),
    "FastGelu": (contrib("FastGelu", X, weights(32)), BOTH),
    "QuickGelu": (contrib("QuickGelu", X, alpha=1.0), BOTH),
    "GatedAdd": (contrib("GatedAdd", X, X, normal(2, 3, 1)), WEBGPU),
    "GatedRMSNorm": (contrib("GatedRMSNorm", X, weights(8), X), WEBGPU),
    "ScaledSiLU": (contrib("ScaledSiLU", X), WEBGPU),
    "a clipped convolution": (convolution(activation="Clip", activation_params=[-1.0, 2.0]), BOTH),
    "a residual": (convolution(normal(2, 6, 4, 4), activation="Relu"), OPENVINO),
    "HardSwish": (convolution(activation="HardSwish"), WEBGPU),
    "Gemm and Relu": (contrib("FusedGemm", X[0], weights(32, 5), activation="Relu"), OPENVINO),
    "Gemm and Tanh": (contrib("FusedGemm", X[0], weights(32, 5), activation="Tanh"), NEITHER),
    "FusedMatMul": (contrib("FusedMatMul", X, X, transB=1, alpha=0.3), OPENVINO),
    "a moved batch": (contrib("FusedMatMul", *[normal(3, 3, 3)] * 2, transBatchA=1), NEITHER),
    "an RMS norm": (contrib("SimplifiedLayerNormalization", X, weights(32), epsilon=0.1), BOTH),
    "its default epsilon": (contrib("SimplifiedLayerNormalization", X / 99, weights(32)), WEBGPU),
    "a skip norm": (contrib("SkipLayerNormalization", X, X, *[weights(32)] * 3), BOTH),
    "a bias but no beta": (
        contrib("SkipLayerNormalization", X, X, weights(32), None, weights(32)),
        WEBGPU,
    ),
    "the sum too": (
        contrib("SkipSimplifiedLayerNormalization", X, X, weights(32), outputs=["y", "", "", "s"]),
        BOTH,
    ),
    "embeddings": (
        contrib(
            "EmbedLayerNormalization",
            *(IDS, None, weights(5, 8), weights(6, 8), None, weights(8), weights(8), KEYS),
            outputs=2,
            epsilon=0.1,
        ),
        OPENVINO,
    ),
    "Attention": (contrib("Attention", *PROJECTION, unidirectional=1, **HEADS), BOTH),
    "a mask": (contrib("Attention", *PROJECTION, KEYS, **HEADS), OPENVINO),
    "a scale": (contrib("Attention", *PROJECTION, scale=0.1, **HEADS), WEBGPU),
    "cross attention": (contrib("MultiHeadAttention", X, *[normal(2, 5, 32)] * 2, **HEADS), BOTH),
    "padded keys": (contrib("MultiHeadAttention", X, X, X, None, KEYS, **HEADS), OPENVINO),
    "a prompt": (grouped(5, 0), BOTH),
    "a window": (grouped(3, 4, local_window_size=2, rotary_interleaved=1), BOTH),
    "softcap": (grouped(1, 4, softcap=1.0), OPENVINO),
    "a cache of fixed length": (grouped(1, 4, is_growing=False), WEBGPU),
    "positions": (contrib("RotaryEmbedding", X, np.int64(IDS), *TABLES, interleaved=1), BOTH),
    "an offset": (contrib("RotaryEmbedding", X, np.array([2]), *TABLES, interleaved=0), WEBGPU),
    "four bits": (four_bits(Stored(octets(5, 1))), BOTH),
    "float zero points": (four_bits(weights(5, 2)), OPENVINO),
    "a quantized table": (
        contrib("GatherBlockQuantized", Stored(octets(5, 16)), IDS, weights(5, 2), block_size=16),
        BOTH,
    ),
    "integers to floats": (
        contrib("MatMulIntegerToFloat", octets(3, 8), Stored(octets(8, 5)), GRID[0], GRID[0]),
        OPENVINO,
    ),
    "QuantizeLinear": (contrib("QuantizeLinear", X, *GRID), OPENVINO),
    "DequantizeLinear": (contrib("DequantizeLinear", octets(3, 8), *GRID), OPENVINO),
}
# WebGPU has no Round.
REFUSED = {("webgpu", "QuantizeLinear")}


@pytest.mark.parametrize(
    ("target", "forms"), [("openvino", OPENVINO_FORMS), ("webgpu", WEBGPU_FORMS)]
)
def test_the_forms_that_are_kept(target, forms):
    kept = {name: model for name, ((model, _), _) in CASES.items() if opwright.check(model, target)}
    assert list(kept) == [name for name, (_, targets) in CASES.items() if target in targets]
    ops = {model.graph.node[0].op_type for model in kept.values()}
    assert ops == {op.rpartition("::")[2] for op in forms}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "name"),
    [(target, name) for target in BOTH for name in CASES if (target, name) not in REFUSED],
)
def test_each_is_right_there_after_rewrite(target, name):
    (model, feeds), _ = CASES[name]
    try:
        process_of(target).load(node("Neg", X)[0])
    except RunError:
        pytest.skip("WebGPU needs a GPU, or Mesa 25 for its software adapter")
    result = opwright.rewrite(model, target, verify=False).to_proto()
    run = process_of(target).load(result, allows_cpu=True)
    assert_same(run(feeds), run_stock(model, feeds), 1e-4)

import numpy as np
import pytest

from tests.rewrites.lower.quantized_nodes import assert_lowers, integers
from tests.rewrites.lower.single_node import Stored, normal

EXPERTS, HIDDEN, INNER = 4, 64, 32
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"swiglu_limit": 0.7, "activation_alpha": 1.7, "activation_beta": 1.0}
SETTINGS = [
    *({"activation_type": name} for name in ("relu", "gelu", "silu", "identity")),
    SWIGLU,
    CLAMPED | {"normalize_routing_weights": 1},
]


def tokens():
    """The last token likes every expert as well, as a row of padding does."""
    logits = normal(6, EXPERTS)
    logits[-1] = 0
    return [normal(2, 3, HIDDEN), logits]


def shapes(settings):
    return (INNER * (1 + ("swiglu_fusion" in settings)), HIDDEN), (HIDDEN, INNER)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("k", "has_bias"), [(1, False), (2, True)])
def test_float_experts(settings, k, has_bias):
    inputs = tokens()
    for outputs, depth in shapes(settings):
        bias = Stored(normal(EXPERTS, outputs)) if has_bias else None
        inputs += [Stored(normal(EXPERTS, outputs, depth) / 8), bias]
    assert_lowers("MoE", inputs, k=k, **settings)


def quantized_inputs(settings, bits, block=None, has_zeros=False, dtype=np.float32):
    inputs, zeros = [each.astype(dtype) for each in tokens()], []
    for outputs, depth in shapes(settings):
        scales = (EXPERTS, outputs, depth // block) if block else (EXPERTS, outputs)
        inputs += [
            Stored(integers(np.uint8, EXPERTS, outputs, depth * bits // 8)),
            Stored(normal(*scales, dtype=dtype) / 2 ** (bits + 2)),
            Stored(normal(EXPERTS, outputs, dtype=dtype)),
        ]
        zeros += [Stored(integers(np.uint8, *scales[:-1], -(-scales[-1] * bits // 8)))]
    return inputs + [None] * 3 + (zeros if has_zeros else [None] * 2)


@pytest.mark.parametrize("settings", SETTINGS)
def test_activations_of_quantized_experts(settings):
    assert_lowers("QMoE", quantized_inputs(settings, 4), k=2, **settings)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("bits", "block"), [(2, None), (4, None), (8, None), (4, 16), (2, 16)])
def test_layouts_of_quantized_experts(bits, block, has_zeros):
    inputs = quantized_inputs(SWIGLU, bits, block, has_zeros)
    assert_lowers("QMoE", inputs, k=3, expert_weight_bits=bits, block_size=block, **SWIGLU)


def test_float16_experts():
    inputs = quantized_inputs(SWIGLU, 4, dtype=np.float16)
    assert_lowers("QMoE", inputs, k=2, tolerance=4e-3, **SWIGLU)


@pytest.mark.parametrize("normalizes", [0, 1])
def test_separate_mixing_weights(normalizes):
    inputs = [*quantized_inputs(SWIGLU, 4), None, normal(6, EXPERTS)]
    assert_lowers(
        "QMoE", inputs, k=2, normalize_routing_weights=normalizes, tolerance=1e-4, **SWIGLU
    )

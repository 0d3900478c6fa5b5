import numpy as np
import pytest

import opwright
from opwright.models.errors import IllegalModelError
from tests.rewrites.lower.single_node import assert_lowers, int32, lowered, normal, single_node
from tests.support import assert_same, run_stock

ATTENTION = "com.microsoft::Attention"
MULTI_HEAD = "com.microsoft::MultiHeadAttention"
MASKS = {
    "none": lambda keys: None,
    "ends": lambda keys: int32([keys, 2]),
    "ends and starts": lambda keys: int32([keys, 3, 1, 0]),
    "per key": lambda keys: int32(np.arange(keys) >= [[0], [2]]),
    "per query": lambda keys: int32(normal(2, 3, keys) > -0.5),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention_with_a_cache(mask, is_causal):
    inputs = [normal(2, 3, 6), normal(6, 24), normal(24), MASKS[mask](5), normal(2, 2, 2, 2, 4)]
    assert_lowers(ATTENTION, inputs, 2, num_heads=2, unidirectional=is_causal, tolerance=1e-4)


def test_attention_with_a_bias_a_scale_and_wider_values():
    inputs = [normal(2, 3, 6), normal(6, 28), normal(28), int32([3, 1]), None, normal(1, 2, 3, 3)]
    attributes = {"qkv_hidden_sizes": [8, 8, 12], "scale": 0.3, "mask_filter_value": -2.0}
    assert_lowers(ATTENTION, inputs, num_heads=2, **attributes)


@pytest.mark.parametrize("mask", ["none", "ends", "per key", "per query"])
@pytest.mark.parametrize("is_causal", [0, 1])
def test_multi_head_attention_with_a_cache(mask, is_causal):
    tokens = [normal(2, 3, 8) for _ in range(3)]
    cache = [normal(2, 2, 2, 4) for _ in range(2)]
    inputs = [*tokens, normal(24), MASKS[mask](5), normal(2, 1, 3, 5), *cache]
    assert_lowers(MULTI_HEAD, inputs, 3, num_heads=2, unidirectional=is_causal, tolerance=1e-4)


@pytest.mark.parametrize("is_causal", [0, 1])
def test_cross_attention(is_causal):
    inputs = [normal(2, 3, 8), normal(2, 5, 8), normal(2, 5, 12), normal(28)]
    assert_lowers(MULTI_HEAD, inputs, num_heads=2, unidirectional=is_causal)


def test_cross_attention_on_cached_keys():
    inputs = [normal(2, 3, 8), normal(2, 2, 5, 4), normal(2, 2, 5, 4), normal(24)]
    assert_lowers(MULTI_HEAD, inputs, num_heads=2)


@pytest.mark.parametrize("packed_count", [2, 3])
def test_packed_layouts_match_the_kernel_on_separate_inputs(packed_count):
    tokens, rest = [normal(2, 3, 8) for _ in range(3)], [normal(24), int32([3, 2])]
    packed = np.stack([each.reshape(2, 3, 2, 4) for each in tokens[-packed_count:]], axis=3)
    inputs = [packed, None] if packed_count == 3 else [tokens[0], packed]
    model, feeds = single_node(MULTI_HEAD, [*inputs, None, *rest], num_heads=2)
    expected = run_stock(*single_node(MULTI_HEAD, [*tokens, *rest], num_heads=2))
    assert_same(run_stock(lowered(model), feeds), expected, 1e-5)


def test_the_scores_output():
    inputs = [*(normal(2, 3, 8) for _ in range(3)), None, MASKS["per key"](3), normal(1, 2, 3, 3)]
    model, feeds = single_node(MULTI_HEAD, inputs, 4, num_heads=2)
    model.graph.output[3].type.tensor_type.elem_type = 1
    assert_same(run_stock(lowered(model), feeds), run_stock(model, feeds), 1e-5)


@pytest.mark.parametrize("mask", [[[0], [1]], [[0]]], ids=str)
def test_attention_ignores_a_mask_of_one_column(mask):
    inputs = [normal(2, 3, 6), normal(6, 24), normal(24), int32(mask)]
    assert_lowers(ATTENTION, inputs, num_heads=2, mask_filter_value=-1e30)


@pytest.mark.parametrize("outputs", [1, 2, ["y", "", "values"]], ids=str)
def test_a_past_without_a_present_is_refused(outputs):
    inputs = [*(normal(2, 3, 8) for _ in range(3)), None, None, None, *[normal(2, 2, 2, 4)] * 2]
    model, _ = single_node(MULTI_HEAD, inputs, outputs, num_heads=2)
    with pytest.raises(IllegalModelError, match="a past but no present"):
        opwright.rewrite(model)


def test_a_shared_buffer_is_refused_by_name():
    inputs = [normal(2, 3, 6), normal(6, 24), normal(24)]
    model, _ = single_node(ATTENTION, inputs, num_heads=2, past_present_share_buffer=1)
    with pytest.raises(IllegalModelError, match="past_present_share_buffer is not supported"):
        opwright.rewrite(model)

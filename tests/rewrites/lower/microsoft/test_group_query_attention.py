import numpy as np
import pytest

import opwright
from opwright.models.errors import IllegalModelError
from tests.rewrites.lower.single_node import (
    assert_lowers,
    int32,
    lowered,
    normal,
    run_openvino,
    single_node,
)
from tests.support import assert_same, run_stock

GROUPED = "com.microsoft::GroupQueryAttention"
HEADS = {"num_heads": 4, "kv_num_heads": 2}
# New tokens, rows in the old cache, and each batch entry's length afterwards.
STEPS = {
    "padded prompt": (5, None, [5, 2]),
    "prompt into an empty cache": (3, 0, [3, 3]),
    "prompt into a buffer": (3, 8, [2, 3]),
    "token into a growing cache": (1, 4, [5, 2]),
    "token into a buffer": (1, 8, [3, 6]),
    "second prompt": (3, 4, [7]),
}


def step_inputs(step, dtype=np.float32, pairs=16):
    new, old, lengths = STEPS[step]
    batch = len(lengths)
    tokens = [normal(batch, new, heads * 32, dtype=dtype) for heads in (4, 2, 2)]
    cache = [None if old is None else normal(batch, 2, old, 32, dtype=dtype) for _ in range(2)]
    angles = normal(12, pairs)
    tables = [np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)]
    return [*tokens, *cache, int32(lengths) - 1, int32(max(lengths)), *tables]


@pytest.mark.parametrize("step", STEPS)
def test_rotary_and_cache(step):
    assert_lowers(GROUPED, step_inputs(step), 3, do_rotary=1, **HEADS)


@pytest.mark.parametrize("step", ["padded prompt", "token into a buffer"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"local_window_size": 2},
        {"softcap": 1.5, "scale": 0.4, "smooth_softmax": 1},
        {"causal": 0},
    ],
    ids=str,
)
def test_attributes(step, attributes):
    assert_lowers(GROUPED, step_inputs(step)[:7], 3, **attributes, **HEADS)


@pytest.mark.parametrize("step", ["padded prompt", "token into a buffer", "second prompt"])
def test_packed_input_with_positions_bias_and_sinks(step):
    new, _, lengths = STEPS[step]
    inputs = step_inputs(step, pairs=8)
    inputs[:3] = np.concatenate(inputs[:3], axis=2), None, None
    positions = (np.arange(len(lengths) * new).reshape(-1, new) * 5 + 2) % 12
    inputs += [positions, normal(1, 4, new, max(lengths)), normal(4)]
    assert_lowers(GROUPED, inputs, 3, do_rotary=1, rotary_interleaved=1, **HEADS)


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS)
def test_on_openvino(step):
    """With the window, some padding sees no key at all."""
    model, feeds = single_node(
        GROUPED, step_inputs(step), 3, do_rotary=1, local_window_size=2, **HEADS
    )
    assert_same(run_openvino(lowered(model), feeds), run_stock(model, feeds), 2e-5)


@pytest.mark.parametrize("step", ["prompt into a buffer", "token into a buffer"])
@pytest.mark.parametrize(
    "attributes", [{}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1}], ids=str
)
def test_a_shared_cache_with_no_new_keys(step, attributes):
    inputs = step_inputs(step)
    inputs[1:3] = (each[:, :0] for each in inputs[1:3])
    assert_lowers(GROUPED, inputs[: 9 if attributes else 7], 3, **attributes, **HEADS)


def test_more_positions_than_tokens():
    inputs = [*step_inputs("token into a buffer"), np.array([[1, 2, 3], [4, 5, 6]])]
    assert_lowers(GROUPED, inputs, 3, do_rotary=1, **HEADS)


def test_a_past_without_a_present_is_refused():
    model, _ = single_node(GROUPED, step_inputs("second prompt")[:7], **HEADS)
    with pytest.raises(IllegalModelError, match="a past but no present"):
        opwright.rewrite(model)


def test_no_cache_at_all():
    assert_lowers(GROUPED, step_inputs("padded prompt")[:7], **HEADS)


def test_float16():
    inputs = step_inputs("token into a growing cache", np.float16)
    assert_lowers(GROUPED, inputs, 3, do_rotary=1, tolerance=4e-3, **HEADS)


def test_a_quantised_cache_is_refused_by_name():
    model, _ = single_node(
        GROUPED, step_inputs("second prompt"), k_quant_type="PER_TENSOR", **HEADS
    )
    with pytest.raises(IllegalModelError, match="k_quant_type is not supported"):
        opwright.rewrite(model)


@pytest.mark.parametrize("shape", [(2, 3, 16), (2, 2, 3, 8)], ids=str)
@pytest.mark.parametrize("positions", [[4], [[0, 5, 2], [1, 1, 7]]], ids=str)
@pytest.mark.parametrize(
    "attributes", [{}, {"interleaved": 1, "rotary_embedding_dim": 4, "num_heads": 2}], ids=str
)
def test_rotary_embedding(shape, positions, attributes):
    pairs = attributes.get("rotary_embedding_dim", 8) // 2
    inputs = [normal(*shape), np.array(positions), normal(9, pairs), normal(9, pairs)]
    assert_lowers("com.microsoft::RotaryEmbedding", inputs, **attributes)


@pytest.mark.parametrize("shape", [(2, 3, 32), (2, 2, 3, 16)], ids=str)
@pytest.mark.parametrize("positions", [[4], [[0, 5, 2], [1, 1, 8]]], ids=str)
@pytest.mark.parametrize("turned", [6, 8])
def test_rotary_embedding_with_tables_as_wide_as_the_head(shape, positions, turned):
    inputs = [normal(*shape), np.array(positions), normal(9, 8), normal(9, 8)]
    attributes = {"rotary_embedding_dim": turned, "num_heads": 2}
    assert_lowers("com.microsoft::RotaryEmbedding", inputs, **attributes)

"""The CachedAttention kernel on random steps and odd values, against its NumPy reference."""

import numpy as np
import pytest

from opwright.graph.sample_models import sample_model
from opwright.ops.builtin.cached_attention.definition import CACHED_ATTENTION
from opwright.ops.record import Sample
from tests.support import assert_same, run_with_kernels


def assert_like_the_reference(*inputs, **attributes):
    sample = Sample(*inputs, **attributes)
    with np.errstate(all="ignore"):
        expected = CACHED_ATTENTION.evaluate(sample.inputs, attributes)
    model, feeds = sample_model(CACHED_ATTENTION, sample, dynamic=True)
    assert_same(run_with_kernels(model, feeds), expected, 5e-5)


def random_step(seed):
    random = np.random.default_rng(seed)
    batch, kv_heads, group = map(int, random.integers(1, 4, 3))
    size, tokens = random.choice([2, 10, 32, 72, 130]), random.choice([1, 1, 2, 7, 15, 16, 33, 70])
    rows = random.choice([0, 1, 17, 64, 129, 800])

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    new = [normal(batch, tokens, count * size) for count in (kv_heads * group, kv_heads, kv_heads)]
    past = [normal(batch, kv_heads, rows, size) for _ in range(2)]
    return random, new, past, {"heads": kv_heads * group, "kv_heads": kv_heads, "scale": size**-0.5}


@pytest.mark.parametrize("seed", range(60))
def test_random_lengths_and_windows(seed):
    random, new, past, layout = random_step(seed)
    (batch, _, rows, size), tokens = past[0].shape, new[0].shape[1]
    lengths = random.integers(0, rows + 1, batch) + tokens
    if seed % 4 == 0:  # padded prompts
        lengths = random.integers(1, tokens + 1, batch)
    total = max(*lengths, tokens)
    angles = random.standard_normal((total, random.integers(1, size // 2 + 1)), np.float32)
    assert_like_the_reference(
        *(np.concatenate(new, axis=2), *past, None, None),
        *(np.int32(lengths - 1), np.int32(total), np.cos(angles), np.sin(angles)),
        window=int(random.choice([0, 0, 1, 9, 100])),
        softcap=float(random.choice([0, 0, 3])),
        interleaved=seed % 2,
        **layout,
    )


@pytest.mark.parametrize("seed", range(40))
def test_random_masks_and_values_that_are_not_finite(seed):
    random, new, past, layout = random_step(seed)
    (batch, _, rows, _), tokens = past[0].shape, new[0].shape[1]
    sizes = np.array([batch, layout["heads"], tokens, rows + tokens])
    mask = random.random(np.where(random.random(4) < 0.7, sizes, 1)) < random.choice([0.1, 0.99])
    spoiled = [*new, *past][seed % 5]
    if seed % 2 and spoiled.size:
        spoiled.flat[random.integers(spoiled.size)] = np.nan
    assert_like_the_reference(
        *(new[0], *past, *new[1:], None, None, None, None, mask),
        fill=float(random.choice([-np.inf, np.finfo(np.float32).min, -5])),
        zeroes=str(random.choice(["nothing", "masked_rows", "nan_rows"])),
        **layout,
    )


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_nothing_new(batch, tokens):
    new, past = np.ones((batch, tokens, 8), np.float32), np.ones((batch, 2, 5, 4), np.float32)
    inputs = new, past, 2 * past, new, new, None, None, None, None, np.array(False)
    assert_like_the_reference(*inputs, heads=2, kv_heads=2)

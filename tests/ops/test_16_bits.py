"""Kept int16 weights, and attention in 16 bits, against NumPy in float64."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

import opwright
from opwright.graph.sample_models import sample_model
from opwright.ops.builtin.linear_layer16.definition import LINEAR_LAYER16, scales_of
from opwright.ops.builtin.masked_attention16.definition import MASKED_ATTENTION16
from opwright.ops.record import Sample
from tests.support import assert_same, run_with_kernels

CONSTANTS = ("weights", "scales", "up")


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_near(actual, expected, bound):
    """The relative error of each row."""
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    errors = np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    assert errors.max() < bound


def gated_layer(rows, depth=131, columns=70):
    x, residual = normal(rows, depth), normal(rows, columns)
    weights, up = normal(depth, columns), normal(depth, columns, seed=1)
    sample = Sample(x, weights, scales_of(weights, up), None, residual, up)
    wide = x.astype(np.float64)
    return sample, (wide @ weights) * (wide @ up) + residual


@pytest.mark.parametrize("rows", [1, 13, 255, 256, 523])
def test_kept_weights_give_the_same_on_every_run_and_thread(rows):
    sample, expected = gated_layer(rows)
    model, feeds = sample_model(LINEAR_LAYER16, sample, constants=CONSTANTS)
    session = opwright.InferenceSession(model.SerializeToString())
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: session.run(None, feeds), range(8))
    assert_near(first[0], expected, 1e-3)
    for other in others:
        assert_same(other, first)


def test_one_row_that_cannot_be_rounded_among_many():
    sample, expected = gated_layer(300)
    sample.inputs[0][290, 5] = np.nan
    (result,) = run_with_kernels(*sample_model(LINEAR_LAYER16, sample, constants=CONSTANTS))
    assert np.isnan(result[290]).all()
    assert_near(np.delete(result, 290, 0), np.delete(expected, 290, 0), 1e-5)


def test_weights_that_may_be_fed_are_not_kept():
    sample, expected = gated_layer(20)
    model, feeds = sample_model(LINEAR_LAYER16, sample, constants=CONSTANTS)
    model.graph.input.append(helper.make_tensor_value_info("up", 1, sample.inputs[5].shape))
    session, residual = opwright.InferenceSession(model.SerializeToString()), feeds["residual"]
    assert_near(session.run(None, feeds)[0], expected, 1e-3)
    (negated,) = session.run(None, feeds | {"up": -sample.inputs[5]})
    assert_near(negated, 2 * residual - expected, 1e-3)


def attention_error_within(bound, query, key, value, mask):
    scale = np.float32(query.shape[-1] ** -0.5)
    sample = Sample(query, key, value, scale, np.float32(-np.inf), mask)
    logits = np.where(mask, -np.inf, query.astype(np.float64) @ key.swapaxes(2, 3) * scale)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    expected = weights @ value / weights.sum(-1, keepdims=True)
    assert_near(run_with_kernels(*sample_model(MASKED_ATTENTION16, sample))[0], expected, bound)


@pytest.mark.parametrize(("queries", "keys", "size"), [(48, 48, 32), (77, 1501, 64), (65, 131, 37)])
def test_attention_at_odd_sizes(queries, keys, size):
    query, key = normal(2, 2, queries, size), normal(2, 2, keys, size, seed=1)
    causal = ~np.tri(queries, keys, keys - queries, dtype=bool)
    attention_error_within(1e-3, query, key, normal(2, 2, keys, size + 3), causal)


def test_attention_with_equal_weights_and_values_does_not_overflow():
    ones = np.ones((1, 1, 256, 1), np.float32)
    attention_error_within(1e-3, ones, ones, ones, np.zeros(256, bool))


def test_a_large_masked_row_and_a_sink_cost_the_others_no_digits():
    query, key, value = (normal(1, 2, 600, 64, seed=seed) for seed in range(3))
    key[..., 599, :], value[..., 599, :] = 1e6, 1e9
    query[..., 0], key[..., 0, 0], value[..., 0, :] = 4, 20, 1e-3
    attention_error_within(2e-3, query, key, value, np.arange(600) == 599)

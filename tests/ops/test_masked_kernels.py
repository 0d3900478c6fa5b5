"""MaskedSoftmax and MaskedAttention against the same steps in eager PyTorch."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opwright
from opwright.graph.sample_models import sample_model
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.masked_softmax.definition import FILLS, MASKED_SOFTMAX, ZEROES
from tests.support import assert_same, python, run_stock, run_with_kernels, to_torch

LOWEST = float(np.finfo(np.float32).min)
MASKS = ("causal", "left", "right", "window", "blocks", "random", "rows", "all", "none")

seeds = st.integers(0, 2**32).map(np.random.default_rng)
lengths = st.sampled_from([1, 2, 7, 8, 16, 17, 31, 33, 44, 64, 131, 300])
fill_values = st.sampled_from([-np.inf, LOWEST, -1e9, -1e4, -50.0, -3.0, 0.0, 7.0])


def make_mask(kind, random, rows, columns):
    query, key = np.arange(rows)[:, None], np.arange(columns)
    padding = random.integers(0, columns + 1, (2, 1, 1, 1))
    return {
        "causal": key > query + columns - rows,
        "left": (key < padding) | (key > query + columns - rows),
        "right": key >= padding,
        "window": abs(key - query) > 5,
        "blocks": key // 40 != query // 40,
        "random": random.random((2, 3, rows, columns)) < 0.5,
        "rows": query % 3 == 1,
        "all": np.ones(columns, bool),
        "none": np.zeros((1, 1), bool),
    }[kind]


def torch_weights(scores, scale, fill, mask, bias, *, fills="sum", zeroes="nothing", invert=0):
    scores, mask, bias = scores * float(scale), to_torch(mask != bool(invert)), to_torch(bias)
    fill = torch.tensor(float(fill))
    logits = {
        "sum": torch.where(mask, fill, scores + bias),
        "scores": torch.where(mask, fill, scores) + bias,
        "bias": scores + torch.where(mask, fill, bias),
    }[fills]
    weights = logits.softmax(-1)
    if zeroes == "nan_rows":
        return weights.nan_to_num(0)
    is_masked = (logits == -np.inf).all(-1, keepdim=True)
    return weights.masked_fill(is_masked, 0) if zeroes == "masked_rows" else weights


def torch_attention(query, key, value, *masking, **modes):
    queries, keys, values = (to_torch(each).float() for each in (query, key, value))
    result = torch_weights(queries @ keys.mT, *masking, **modes) @ values
    return result.numpy().astype(query.dtype)


def eighths(random, shape, dtype=np.float32):
    """Products of these are exact, so that adding -10000 rounds them in the same way everywhere."""
    return (random.integers(-16, 17, shape) / 8).astype(dtype)


def poison(random, *arrays):
    array = arrays[random.integers(len(arrays))]
    array.flat[random.integers(array.size)] = random.choice([np.nan, np.inf, -np.inf])


@st.composite
def maskings(draw):
    random, rows, columns = draw(seeds), draw(lengths), draw(lengths)
    mask = make_mask(draw(st.sampled_from(MASKS)), random, rows, columns)
    bias = draw(st.sampled_from([(), (columns,), (rows, 1), (3, rows, columns), "masking"]))
    if bias == "masking":
        hidden = make_mask(draw(st.sampled_from(MASKS)), random, rows, columns)
        bias = np.where(hidden, np.float32(draw(fill_values)), np.float32(0))
    else:
        bias = eighths(random, bias) if bias else np.zeros((), np.float32)
    modes = {"fills": draw(st.sampled_from(FILLS)), "zeroes": draw(st.sampled_from(ZEROES))}
    modes["invert"] = invert = draw(st.integers(0, 1))
    inputs = (np.float32(0.25), np.float32(draw(fill_values)), mask != bool(invert), bias)
    return random, rows, columns, inputs, modes


@given(maskings(), st.booleans())
def test_masked_softmax(masking, is_poisoned):
    random, rows, columns, inputs, modes = masking
    x = 8 * eighths(random, (2, 3, rows, columns))
    if is_poisoned:
        poison(random, x, inputs[3])
    model, feeds = sample_model(MASKED_SOFTMAX, opwright.Sample(x, *inputs, **modes))
    expected = [torch_weights(to_torch(x), *inputs, **modes).numpy()]
    assert_same(run_with_kernels(model, feeds), expected, 1e-6)
    assert_same(run_stock(opwright.rewrite(model, verify=False), feeds), expected, 1e-6)


@given(maskings(), st.sampled_from([1, 8, 20, 64]), st.sampled_from([1, 17, 64, 80]), st.booleans())
def test_masked_attention(masking, size, value_size, is_poisoned):
    random, rows, columns, inputs, modes = masking
    query, key = eighths(random, (2, 3, rows, size)), eighths(random, (2, 3, columns, size))
    value = eighths(random, (2, 3, columns, value_size))
    if is_poisoned:
        poison(random, query, key, inputs[3])
    sample = opwright.Sample(query, key, value, *inputs, **modes)
    expected = [torch_attention(*sample.inputs, **modes)]
    assert_same(run_with_kernels(*sample_model(MASKED_ATTENTION, sample)), expected, 1e-5)


def padded(rows, fill, **modes):
    """Keys from 100 on are masked."""
    random = np.random.default_rng(0)
    operands = [eighths(random, (1, 2, count, 16)) for count in (rows, 200, 200)]
    masking = (np.float32(0.25), np.float32(fill), np.arange(200) >= 100, np.zeros((), np.float32))
    return opwright.Sample(*operands, *masking, **modes)


def checked(sample):
    (result,) = run_with_kernels(*sample_model(MASKED_ATTENTION, sample))
    assert_same([result], [torch_attention(*sample.inputs, **sample.attributes)], 1e-5)
    return result


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("zeroes", ["nothing", "nan_rows"])
def test_a_value_that_is_not_finite_spoils_its_column_even_when_masked(rows, bad, zeroes):
    sample = padded(rows, -np.inf, zeroes=zeroes)
    sample.inputs[2][0, 1, 190, 3] = bad
    result = checked(sample)
    assert np.isnan(result[0, 1, :, 3]).all()
    assert np.isnan(result).sum() == rows


@pytest.mark.parametrize("rows", [1, 40])
def test_a_masked_nan_key_is_hidden_by_a_fill_but_not_by_a_bias(rows):
    for fills, is_spoiled in (("sum", False), ("bias", True)):
        sample = padded(rows, -np.inf, fills=fills)
        sample.inputs[1][0, 0, 190, 0] = np.nan
        assert np.isnan(checked(sample)[0, 0]).all() == is_spoiled


@pytest.mark.parametrize("rows", [1, 40])
@pytest.mark.parametrize("fills", FILLS)
def test_a_finite_fill_does_not_always_vanish(rows, fills):
    sample = padded(rows, -10000, fills=fills)
    query, key, value = sample.inputs[:3]
    query[...], value[:, :, :100], value[:, :, 100:] = 64, 0, 1
    key[:, :, :100], key[:, :, 100:] = -64, 0  # the live keys score -16384
    np.testing.assert_allclose(checked(sample), 1, rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_wholly_masked_row_is_nan_uniform_or_zero(rows):
    results = []
    for fill, zeroes in ((-np.inf, "nothing"), (LOWEST, "nan_rows"), (-np.inf, "nan_rows")):
        sample = padded(rows, fill, zeroes=zeroes)
        sample.inputs[5][...] = True
        results.append(checked(sample))
    assert np.isnan(results[0]).all()
    np.testing.assert_allclose(results[1][0, :, 0], sample.inputs[2][0].mean(1), atol=1e-6)
    assert not results[2].any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float16, 1e-3)])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1500), (1100, 1100)])
def test_grouped_heads_side_by_side(dtype, tolerance, rows, columns):
    random = np.random.default_rng(0)
    query = random.standard_normal((1, rows, 4 * 24)).astype(dtype)
    key, value = random.standard_normal((2, 1, columns, 2 * 24)).astype(dtype)
    mask = make_mask("causal", random, rows, columns)
    by_head = [
        to_torch(x).double().unflatten(2, (-1, 24)).transpose(1, 2) for x in (query, key, value)
    ]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *by_head, to_torch(~mask), scale=0.25, enable_gqa=True
    )
    masking = (np.float32(0.25), np.float32(-np.inf), mask)
    sample = opwright.Sample(query, key, value, *masking, heads=4, kv_heads=2, merge_heads=1)
    assert_same(
        run_with_kernels(*sample_model(MASKED_ATTENTION, sample)),
        [expected.transpose(1, 2).flatten(2).numpy().astype(dtype)],
        tolerance,
    )


def test_a_softmax_too_large_for_the_caches():
    random = np.random.default_rng(0)
    x = random.standard_normal((2, 4, 1021, 1021), np.float32)
    masking = (np.float32(0.5), np.float32(-1e9), make_mask("window", random, 1021, 1021))
    inputs = (*masking, np.zeros((), np.float32))
    outputs = run_with_kernels(*sample_model(MASKED_SOFTMAX, opwright.Sample(x, *inputs)))
    assert_same(outputs, [torch_weights(to_torch(x), *inputs).numpy()], 1e-6)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "settings",
    [
        {"NUMBA_BOUNDSCHECK": "1"},
        {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"},
        {"NUMBA_CPU_NAME": "ivybridge", "NUMBA_CPU_FEATURES": "+sse,+f16c"},
    ],
    ids=["bounds checks", "32-byte vectors", "16-byte vectors"],
)
def test_every_kernel_with_bounds_checks_and_at_other_vector_widths(settings):
    folder = os.path.dirname(__file__)  # noqa: PTH120
    code = "import sys, pytest; sys.exit(pytest.main(['-q', '-x', sys.argv[1]]))"
    done = python(code, folder, env=os.environ | settings, timeout=1700)
    assert done.returncode == 0, done.stdout[-3000:]

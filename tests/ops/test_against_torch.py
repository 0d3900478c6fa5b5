"""Reference, decomposition and kernel, each against eager PyTorch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import opwright
from opwright.graph.sample_models import sample_model
from opwright.models import dtypes
from opwright.models.inputs import random_array
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from tests.support import assert_same, from_torch, run_stock, run_with_kernels, to_torch

any_dtype = st.sampled_from(dtypes.NUMBERS_AND_BOOL)
seeds = st.integers(0, 2**32).map(np.random.default_rng)


def bits(array):
    return array.view(f"i{array.itemsize}")


def with_special_values(random, array):
    if not dtypes.is_float(array.dtype):
        return array
    special = random.choice([np.nan, np.inf, -np.inf, -0.0], array.shape)
    return np.where(random.random(array.shape) < 0.3, np.asarray(special, array.dtype), array)


def torch_masked_fill(x, mask, value):
    if x.dtype in (dtypes.UINT16, dtypes.UINT32, dtypes.UINT64):  # which PyTorch refuses
        return torch_masked_fill(bits(x), mask, bits(value)).view(x.dtype)
    return from_torch(to_torch(x).masked_fill(to_torch(mask), to_torch(value)))


def every_route(op, sample, dynamic, constants, opset):
    model, feeds = sample_model(op, sample, dynamic=dynamic, constants=constants, opset=opset)
    count = sample.attributes.get("num_outputs", 1)
    yield op.evaluate(sample.inputs, op.keywords(sample.attributes, count))
    yield run_with_kernels(model, feeds)
    yield run_stock(opwright.rewrite(model, verify=False), feeds)
    yield run_stock(opwright.rewrite(model, fuse=True, verify=False), feeds)


@given(
    arrays.mutually_broadcastable_shapes(num_shapes=2, max_dims=6, min_side=0, max_side=5),
    st.sampled_from([0, 1, 17, 64, 131]),
    any_dtype,
    st.sampled_from([0.0, 0.1, 0.5, 1.0]),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.sampled_from([13, 16, 21]),
    seeds,
)
def test_masked_fill(shapes, last_axis, dtype, density, flags, opset, random):
    invert, dynamic, is_constant = flags
    x_shape, mask_shape = (
        (*shape, random.choice([1, last_axis])) if last_axis else shape
        for shape in shapes.input_shapes
    )
    x, value = (with_special_values(random, random_array(random, s, dtype)) for s in (x_shape, ()))
    mask = np.asarray(random.random(mask_shape) < density)
    expected = torch_masked_fill(x, np.asarray(mask != invert), value)
    sample = opwright.Sample(x, mask, value, invert=int(invert))
    for outputs in every_route(MASKED_FILL, sample, dynamic, ["value"] * is_constant, opset):
        assert_same(outputs, [expected])
        is_zero = expected == 0
        np.testing.assert_array_equal(bits(outputs[0])[is_zero], bits(expected)[is_zero])


@pytest.mark.parametrize("dtype", dtypes.FLOATS, ids=str)
def test_the_kernel_keeps_every_bit_of_a_nan(dtype):
    random = np.random.default_rng(0)
    x = random_array(random, (3, 1000), np.dtype(f"i{dtype.itemsize}"))
    value, mask = np.array(-3, x.dtype), random.random(1000) < 0.5
    sample = opwright.Sample(x.view(dtype), mask, value.view(dtype))
    (result,) = run_with_kernels(*sample_model(MASKED_FILL, sample))
    assert np.isnan(sample.inputs[2])
    assert_same([bits(result)], [np.where(mask, value, x)])


@pytest.mark.parametrize(
    ("x_shape", "mask_shape"),
    [
        ((3, 5, 1021, 1021), (1021, 1021)),  # past the caches
        ((3, 4, 331, 331), (3, 1, 1, 331)),
        ((100_003, 3), (100_003, 1)),
        ((331, 1), (7, 1, 331)),
        ((1_000_003,), (1_000_003,)),
    ],
)
def test_masked_fill_across_many_tasks(x_shape, mask_shape):
    random = np.random.default_rng(0)
    x, value = random.standard_normal(x_shape, np.float32), np.array(-np.inf, np.float32)
    # Long runs, so that whole vectors are masked or kept.
    mask = (np.cumsum(random.random(np.prod(mask_shape)) < 0.01) % 2 == 1).reshape(mask_shape)
    model, feeds = sample_model(MASKED_FILL, opwright.Sample(x, mask, value))
    assert_same(run_with_kernels(model, feeds), [torch_masked_fill(x, mask, value)])


def torch_tensor_split(x, cuts, axis):
    pieces = torch.tensor_split(to_torch(bits(x)), cuts, axis)
    return [piece.contiguous().numpy().view(x.dtype) for piece in pieces]


@given(
    arrays.array_shapes(min_dims=1, max_dims=4, min_side=0, max_side=19),
    st.integers(1, 24) | st.lists(st.integers(-45, 45), max_size=5),
    any_dtype,
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from([11, 13, 18]),
    seeds,
)
def test_tensor_split(shape, cuts, dtype, flags, opset, random):
    dynamic, is_constant = flags
    opset = max(opset, 13) if dtype == dtypes.BFLOAT16 else opset
    x, axis = random_array(random, shape, dtype), int(random.integers(-len(shape), len(shape)))
    expected = torch_tensor_split(x, cuts, axis)
    sample = opwright.Sample(x, np.array(cuts, np.int64), axis=axis, num_outputs=len(expected))
    for outputs in every_route(TENSOR_SPLIT, sample, dynamic, ["cuts"] * is_constant, opset):
        assert_same(outputs, expected)


@pytest.mark.parametrize(
    ("shape", "cuts", "axis"),
    [
        ((8, 509, 2305), 3, -1),  # past the caches
        ((10_000_019,), [7, 9_000_001, 5], 0),
        ((100_003, 2), 2, 1),
        ((100_003, 3), 3, 1),
        ((100_003, 4), 4, 1),
        ((100_003, 7), 5, 1),
        ((3, 300_007), [1, 2], 1),
    ],
)
def test_tensor_split_across_many_tasks(shape, cuts, axis):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = torch_tensor_split(x, cuts, axis)
    sample = opwright.Sample(x, cuts, axis=axis, num_outputs=len(expected))
    assert_same(run_with_kernels(*sample_model(TENSOR_SPLIT, sample)), expected)


@pytest.mark.parametrize("cuts", [4, 2, 0, -1, [1], [1, 2, 3]], ids=str)
def test_the_decomposition_refuses_cuts_that_make_another_number_of_pieces(cuts):
    sample = opwright.Sample(np.zeros(2, np.float32), cuts, num_outputs=3)
    model, feeds = sample_model(TENSOR_SPLIT, sample, dynamic=True)
    with pytest.raises(opwright.OpwrightError, match="TensorSplit expects"):
        run_stock(opwright.rewrite(model, fuse=True, verify=False), feeds)

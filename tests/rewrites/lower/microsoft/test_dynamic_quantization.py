import numpy as np
import pytest

from tests.rewrites.lower.quantized_nodes import assert_lowers, grid, integers, weights
from tests.rewrites.lower.single_node import Stored, int32, normal

either_type = pytest.mark.parametrize("dtype", [np.uint8, np.int8])
any_grid = pytest.mark.parametrize(
    ("scales", "has_zero"), [((), True), ((12,), True), ((1,), False)]
)


@either_type
@any_grid
def test_products(dtype, scales, has_zero):
    b, (scale, zero) = weights(dtype, 7, 12), grid(dtype, 0.01, *scales, has_zero=has_zero)
    bias = Stored(normal(12)) if has_zero else None
    assert_lowers("DynamicQuantizeMatMul", [normal(2, 3, 7), b, scale, zero, bias])
    a_scale, a_zero = grid(dtype, 0.02, has_zero=has_zero)
    inputs = [integers(dtype, 2, 3, 7), b, a_scale, scale, a_zero, zero, bias]
    assert_lowers("MatMulIntegerToFloat", inputs)


def test_a_scale_for_each_row_and_each_matrix():
    a, b = integers(np.uint8, 2, 3, 7), weights(np.int8, 2, 7, 4)
    scales = [grid(np.int8, 0.02, *shape)[0] for shape in ((2, 3, 1), (2, 1, 4))]
    assert_lowers("MatMulIntegerToFloat", [a, b, *scales])


def test_sixteen_bit_product():
    assert_lowers("MatMulInteger16", [integers(np.int16, 3, 4) // 4, integers(np.int16, 4, 2) // 4])


@pytest.mark.parametrize(
    ("dtype", "scales", "mask", "has_past", "attributes"),
    [
        (np.uint8, (), None, False, {}),
        (np.int8, (24,), int32([3, 2]), False, {"scale": 0.2}),
        (np.int8, (), int32([3, 2, 1, 0]), False, {"mask_filter_value": -3.0}),
        (np.int8, (), int32([[1, 1, 0], [1, 0, 1]]), False, {"unidirectional": 1}),
        (np.uint8, (24,), int32([[1] * 5, [0, 1, 1, 1, 1]]), True, {"unidirectional": 1}),
    ],
)
def test_attention(dtype, scales, mask, has_past, attributes):
    (x_scale, x_zero), (scale, zero) = grid(np.uint8, 0.01), grid(dtype, 0.005, *scales)
    inputs = [integers(np.uint8, 2, 3, 8), weights(dtype, 8, 24), Stored(normal(24))]
    inputs += [x_scale, scale, mask, x_zero, zero, *[normal(2, 2, 2, 2, 4)] * has_past]
    assert_lowers("QAttention", inputs, 1 + has_past, num_heads=2, **attributes)


@either_type
@pytest.mark.parametrize("is_full", [True, False])
def test_embedding(is_full, dtype):
    shapes = [(9, 8), (5, 8), (2, 8) if is_full else None, (8,), (8,)]
    tables = [shape and Stored(integers(dtype, *shape)) for shape in shapes]
    grids = [grid(dtype, 0.01) if shape else [None, None] for shape in shapes]
    ids, bits = int32([[1, 8, 3], [0, 2, 2]]), int32([[1, 1, 0], [1, 0, 0]]) if is_full else None
    inputs = [ids, bits, *tables, bits, *(each[part] for part in (0, 1) for each in grids)]
    assert_lowers("QEmbedLayerNormalization", inputs, 2, epsilon=1e-3)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize(("width", "depth"), [(6, 32), (5, 7)])
def test_bitsandbytes(width, depth, quant_type):
    packed, scales = integers(np.uint8, -(-width * depth // 2)), normal(-(-width * depth // 16))
    inputs = [normal(2, 3, depth), Stored(packed), Stored(scales)]
    sizes = {"K": depth, "N": width, "block_size": 16}
    assert_lowers("MatMulBnb4", inputs, tolerance=3e-6, quant_type=quant_type, **sizes)

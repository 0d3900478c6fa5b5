import ml_dtypes
import numpy as np
import pytest

from tests.rewrites.lower.single_node import Stored, assert_lowers, normal


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(np.uint8, 2), (np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)],
)
def test_matches_the_kernel(dtype, bits, has_zero_points):
    random, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)

    def packed(count):
        columns = -(-count * bits // limits.bits)
        return Stored(random.integers(limits.min, limits.max + 1, (5, columns)).astype(dtype))

    indices = np.array([[0, 4, -1], [2, 5, -6]])
    inputs = [packed(48), indices, Stored(normal(5, 3)), packed(3) if has_zero_points else None]
    assert_lowers("com.microsoft::GatherBlockQuantized", inputs, bits=bits, block_size=16)

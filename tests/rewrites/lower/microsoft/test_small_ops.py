import numpy as np
import pytest

from tests.rewrites.lower.quantized_nodes import assert_lowers
from tests.rewrites.lower.single_node import Stored, normal


@pytest.mark.parametrize(
    ("op", "inputs", "attributes"),
    [
        ("CDist", [normal(3, 4), normal(5, 4)], {}),
        ("CDist", [normal(3, 4, dtype=float), normal(5, 4, dtype=float)], {"metric": "euclidean"}),
        ("GatedAdd", [normal(2, 4), normal(2, 4), normal(2, 1)], {}),
        ("GatedRMSNorm", [normal(2, 3, 8), normal(4), normal(2, 3, 8)], {"epsilon": 0.1}),
        ("GatedRMSNorm", [normal(2, 8), normal(8), normal(2, 8)], {"activation": "sigmoid"}),
        ("ScaledSiLU", [normal(2, 4)], {"alpha": 0.3}),
        ("ScaledSiLU", [normal(2, 4), np.array(2, np.float32)], {"alpha": 0.3}),
        ("ExpandDims", [normal(2, 3), Stored(np.int32(-2))], {}),
        ("GatherND", [normal(2, 3), Stored(np.int32([[1], [0]]))], {}),
        ("GridSample", [normal(1, 2, 4, 4), normal(1, 3, 3, 2)], {}),
        ("GridSample", [normal(1, 2, 4, 4), normal(1, 3, 3, 2)], {"mode": "bicubic"}),
        ("Pad", [normal(2, 3), Stored(np.int64([1, 0, 0, 2])), Stored(normal(1))], {}),
        ("Pad", [normal(2, 3), Stored(np.int64([[1, 0, 0, 2]]))], {"mode": "reflect"}),
        ("Range", [np.array(2), np.array(9)], {}),
        ("Range", [np.float32([2]), np.float32([-9]), np.float32([-2])], {}),
        ("Trilu", [normal(3, 4), np.array([1])], {"upper": 0}),
    ],
)
def test_matches_the_kernel(op, inputs, attributes):
    assert_lowers(op, inputs, **attributes)

import numpy as np
import pytest

import opwright
from tests.rewrites.lower.single_node import single_node
from tests.rewrites.targets.described import npu
from tests.support import assert_same, op_types, run_stock

# Neighbours that no float tells apart, ties, and values that agree in their low 32 bits.
X = np.array([[2**62, 2**62 + 1, -(2**62), 2**62 + 1, 7], [5, 2**32 + 5, -1, -(2**32) - 1, 2**31]])


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("attributes", [{}, {"axis": -1, "keepdims": 0, "select_last_index": 1}])
def test_int64_is_exact_without_its_kernel(op, attributes, tmp_path):
    model, feeds = single_node(op, [np.tile(X, 7)], **attributes)
    result = opwright.rewrite(model, npu(tmp_path, ArgMax='["float32"]', ArgMin='["float32"]'))
    assert "Equal" in op_types(result)
    assert_same(run_stock(result, feeds), run_stock(model, feeds))

import numpy as np
import pytest

import opwright
from opwright.models.dtypes import name_of
from opwright.ops import catalog

BUILT_IN = [op for op in catalog.all_ops() if op.reference.__module__.startswith("opwright.")]


@pytest.mark.parametrize(
    ("op", "binding"),
    [
        pytest.param(op, binding, id="-".join([op.name, *map(name_of, binding.values())]))
        for op in BUILT_IN
        for binding in op.bindings()
    ],
)
def test_kernel_decomposition_and_shape_rule_agree_with_the_reference(op, binding):
    assert opwright.check_op(op, op.samples(np.random.default_rng(0), *binding.values())) > 0

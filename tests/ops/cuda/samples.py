"""Holding a CUDA kernel to its reference."""

import numpy as np
import pytest

from opwright.ops.record import NUM_OUTPUTS
from opwright.tools.gpu.samples import OPS
from opwright.verification.difference import TOLERANCES
from tests.support import assert_same

each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def check(op, sample, run, tolerance=None):
    if sample.raises:
        with pytest.raises(Exception) as caught:
            run(op, sample)
        assert sample.raises in str(caught.value)
        return
    keywords = op.keywords(sample.attributes, sample.attributes.get(NUM_OUTPUTS, len(op.outputs)))
    with np.errstate(all="ignore"):
        expected = op.evaluate(sample.inputs, keywords)
    actual = run(op, sample)
    usual = 0 if op.moves_bits else TOLERANCES.get(expected[0].dtype, 0) / 4
    assert_same(actual, expected, tolerance or usual)
    if op.moves_bits:
        assert [each.tobytes() for each in actual] == [each.tobytes() for each in expected]

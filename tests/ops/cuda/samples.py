"""The samples to run the CUDA kernels on, and how their results are judged."""

import numpy as np
import pytest

from opwright.ops import catalog
from opwright.ops.record import DOMAIN, NUM_OUTPUTS
from opwright.verification.difference import TOLERANCES
from tests.ops.cuda.hard_cases import HARD_CASES
from tests.support import assert_same

OPS = [op for op in catalog.all_ops() if op.cuda and op.domain == DOMAIN]
each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def samples_of(op):
    random = np.random.default_rng(0)
    for binding in filter(op.runs_in_session, op.bindings()):
        yield from op.samples(random, *binding.values())
    if op.name in HARD_CASES:
        yield from HARD_CASES[op.name](random)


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

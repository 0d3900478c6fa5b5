"""What the tests of a runtime's limits share. Lowered models are compared on onnxruntime's CPU."""

import numpy as np
import pytest

import opwright
from opwright.models.errors import IllegalModelError
from tests.rewrites.lower.single_node import Stored, normal, single_node
from tests.support import assert_same, op_types, run_stock


def weights(*shape):
    return Stored(normal(*shape))


def stored(values, dtype=np.int64):
    return Stored(np.array(values, dtype))


def node(op, *inputs, outputs=1, opset=20, is_dynamic=False, **attributes):
    return single_node(op, inputs, outputs, opset, is_dynamic, **attributes)


def recurrent(op, *more, directions=1, **attributes):
    width = {"RNN": 3, "GRU": 9, "LSTM": 12}[op]
    matrices = weights(directions, width, 4), weights(directions, width, 3)
    direction = "bidirectional" if directions == 2 else None
    return node(
        op, normal(5, 2, 4), *matrices, *more, hidden_size=3, direction=direction, **attributes
    )


def each_of(cases):
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def assert_kept(target, model, feeds):
    assert not opwright.check(model, target).findings
    assert op_types(opwright.rewrite(model, target, verify=False)) == op_types(model)


def assert_lowered(target, model, feeds):
    assert not opwright.check(model, target)
    result = opwright.rewrite(model, target, verify=False)
    assert opwright.check(result.model, target)
    assert_same(run_stock(result, feeds), run_stock(model, feeds), 2e-5)
    return result


def assert_refused(target, model, cause):
    with pytest.raises(IllegalModelError, match=cause):
        opwright.rewrite(model, target, verify=False)

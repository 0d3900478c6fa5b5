"""Inferred shapes against the real outputs of ONNX's node tests."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from opwright.graph.facts import Facts
from opwright.graph.inference import shape_of
from opwright.models import loading
from tests.support import parse


def inferred(proto):
    model = loading.load(proto)
    facts = Facts(model)
    facts.enter(model.graph, None)
    for node in model.graph:
        facts.infer(node)
    return model.graph.outputs


def test_two_named_axes_do_not_broadcast_to_either_name():
    model = parse(
        "g (float[a] x, float[b] y) => (p, q, r) {p = Add(x, y) q = Mul(y, x) r = Neg(x)}"
    )
    first, second, own = map(shape_of, inferred(model))
    assert first == second
    assert first not in (own, ("b",))


def with_dynamic_axes(case):
    """Small later inputs become constants, and each size above 1 becomes a name."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for position, (value, data) in enumerate(
        zip(model.graph.input, case.data_sets[0][0], strict=False)
    ):
        if position and isinstance(data, np.ndarray) and data.size < 9:
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, value.name))
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value > 1:
                dim.dim_param = f"size{dim.dim_value}"
    constants = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in constants]:
        model.graph.input.remove(value)
    return model


def size_of(dim):
    if isinstance(dim, int):
        return dim
    names = [name for name in dim.free_symbols() if name.startswith("size")]
    size = dim.evaluate({name: int(name.removeprefix("size")) for name in names})
    return size if isinstance(size, int) else None


@pytest.mark.slow
def test_no_inferred_shape_is_wrong():
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    wrong = []
    for case in cases:
        for model in (case.model, with_dynamic_axes(case)):
            for value, real in zip(inferred(model), case.data_sets[0][1], strict=True):
                if isinstance(real, np.ndarray) and shape_of(value) is not None:
                    sizes = zip(map(size_of, value.shape), real.shape, strict=False)
                    if len(value.shape) != real.ndim or any(a not in (None, b) for a, b in sizes):
                        wrong.append(case.name)
    assert len(cases) > 2000
    assert wrong == []

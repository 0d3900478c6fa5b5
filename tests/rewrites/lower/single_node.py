"""Models of one node, and comparing their rewrite with onnxruntime's own kernel."""

import importlib.util
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opwright
from opwright.tools.targets.environments import process_of
from tests.support import assert_same, run_stock

_random = np.random.default_rng(0)


class Stored(NamedTuple):
    """An input that is an initializer."""

    array: np.ndarray


def normal(*shape, dtype=np.float32):
    return _random.normal(size=shape).astype(dtype)


def int32(values):
    return np.array(values, np.int32)


def single_node(op, inputs, outputs=1, opset=17, is_dynamic=True, **attributes):
    """The model and its feeds. `outputs` is a count, or a name or "" for each."""
    domain, _, op_type = op.rpartition("::")
    names = ["" if given is None else f"in{i}" for i, given in enumerate(inputs)]
    results = [f"out{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    named = [(name, given) for name, given in zip(names, inputs, strict=True) if name]
    feeds = {name: given for name, given in named if not isinstance(given, Stored)}
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "node",
        [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(array.dtype),
                [None] * array.ndim if is_dynamic else array.shape,
            )
            for name, array in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(given.array, name) for name, given in named if name not in feeds],
    )
    imports = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1)] * bool(domain)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def lowered(model, opset=None):
    """Checked to be standard ONNX. The outputs of these models declare no shape."""
    proto = opwright.rewrite(model, "portable", opset=opset, verify=False).to_proto()
    assert [entry.domain for entry in proto.opset_import] == [""]
    assert all(onnx.defs.has(node.op_type) for node in proto.graph.node)
    onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    return proto


def assert_lowers(op, inputs, outputs=1, *, tolerance=2e-5, **attributes):
    """At an old opset with no size known, and at a new one with every size known."""
    for opset, is_dynamic in ((13, True), (23, False)):
        model, feeds = single_node(op, inputs, outputs, opset, is_dynamic, **attributes)
        assert_same(run_stock(lowered(model), feeds), run_stock(model, feeds), tolerance)


def run_openvino(proto, feeds):
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("OpenVINO is not installed")
    return process_of("openvino").load(proto)(
        {each.name: feeds[each.name] for each in proto.graph.input}
    )

"""Inputs for quantized nodes, and comparing their rewrite with onnxruntime's own kernel."""

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx import helper

from opwright.graph.facts import infer_everything, shape_of
from tests.rewrites.lower.single_node import Stored, lowered, single_node
from tests.support import assert_same, run_stock

_random = np.random.default_rng(0)


def integers(dtype, *shape):
    return _random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def weights(dtype, *shape):
    """Of 7 bits, because onnxruntime's sums of two products saturate on a CPU without VNNI."""
    return Stored(integers(dtype, *shape) // 2)


def grid(dtype, scale, *shape, has_zero=True):
    """A scale near this one, and a zero point near the middle of the type."""
    scales = np.asarray(scale * _random.uniform(0.8, 1.2, shape), np.float32)
    middle = (np.iinfo(dtype).min + np.iinfo(dtype).max) // 2
    zeros = np.asarray(middle + _random.integers(-9, 9, shape), dtype)
    return [Stored(scales), Stored(zeros) if has_zero else None]


def assert_within_a_step(actual, expected, tolerance=2e-5, share=0.01):
    """Two right ways to compute a quantized result may round a few values differently."""
    assert [(each.dtype, each.shape) for each in actual] == [(e.dtype, e.shape) for e in expected]
    for got, wanted in zip(actual, expected, strict=True):
        if wanted.dtype.kind in "iu" and wanted.itemsize <= 2:
            steps = np.abs(got.astype(int) - wanted)
            assert steps.max() <= 1
            assert steps.sum() <= 1 + steps.size * share
            assert wanted.size == 1 or len(np.unique(wanted)) > 2
        else:
            assert_same([got], [wanted], tolerance)


def assert_inferred(model, expected):
    """Types, ranks and every size that is claimed, against what the kernel gave."""
    outputs = infer_everything(ir.from_proto(model)).model.graph.outputs
    for value, array in zip(outputs, expected, strict=True):
        assert value.dtype.numpy() == array.dtype
        for claimed, size in zip(shape_of(value), array.shape, strict=True):
            assert not isinstance(claimed, int) or claimed == size


def run_unoptimised(model, feeds):
    """onnxruntime would fuse the result back into the very kernel that it is compared with."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_lowers(op, inputs, outputs=1, *, tolerance=2e-5, **attributes):
    """At an old opset with no size known, and at a new one with every size known."""
    for opset, is_dynamic in ((11, True), (21, False)):
        model, feeds = single_node(f"com.microsoft::{op}", inputs, outputs, opset, is_dynamic)
        model.graph.node[0].attribute.extend(helper.make_node(op, [], [], **attributes).attribute)
        expected, proto = run_stock(model, feeds), lowered(model)
        assert_inferred(model, expected)
        assert_within_a_step(run_unoptimised(proto, feeds), expected, tolerance)
        assert_within_a_step(run_stock(proto, feeds), expected, tolerance)

"""TensorFlow's sparse ops, where a converter left them in the graph."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.ops.builtin.sparse_fill_empty_rows.definition import SPARSE_FILL_EMPTY_ROWS
from opwright.ops.builtin.sparse_reshape.definition import SPARSE_RESHAPE
from opwright.ops.builtin.sparse_segment.definition import (
    SPARSE_SEGMENT_MEAN,
    SPARSE_SEGMENT_SQRT_N,
    SPARSE_SEGMENT_SUM,
)
from opwright.ops.builtin.sparse_to_dense.definition import SPARSE_TO_DENSE
from opwright.ops.record import Op
from opwright.rewrites.engine.rule import Replacement, Rule, Site, Stage

_PREFIXES = ("", "ai.onnx.converters.tensorflow::", "ai.onnx.contrib::")


def _keywords(op: Op, node: ir.Node) -> dict[str, Any]:
    # A converter may drop `validate_indices`, and a check that was off must not come on.
    return op.keywords({"validate_indices": 0} | attribute_values(node), len(node.outputs))


def _recognizer(name: str, op: Op, *suffixes: str) -> Rule:
    """Our ops take TensorFlow's inputs, but index with int64 alone.

    Indices that come out have the dtype of those that went in, as in TensorFlow.js.
    """
    takes_index = [operand.type == dtypes.INT64 for operand in op.inputs]
    gives_index = [operand.type == dtypes.INT64 for operand in op.outputs]

    def apply(g: Site, node: ir.Node) -> Replacement:
        try:
            given = op.padded(node.inputs)
        except ValueError as error:
            raise Decline(str(error)) from error
        inputs = [
            g.cast(value, dtypes.INT64)
            if is_index and value is not None and g.dtype(value) in dtypes.INTEGERS
            else value
            for value, is_index in zip(given, takes_index, strict=True)
        ]
        results = op.as_outputs(g.call(op, *inputs, **_keywords(op, node)))
        return [
            g.cast(result, g.dtype(given[0])) if is_index else result
            for result, is_index in zip(results, gives_index, strict=True)
        ][: len(node.outputs)]

    def evaluate(node: ir.Node, given: Sequence[Any]) -> Sequence[Any]:
        inputs = [
            data.astype(dtypes.INT64) if is_index and data is not None else data
            for data, is_index in zip(op.padded(given), takes_index, strict=True)
        ]
        return [
            result.astype(given[0].dtype) if is_index else result
            for result, is_index in zip(
                op.evaluate(inputs, _keywords(op, node)), gives_index, strict=True
            )
        ]

    roots = tuple(prefix + op.name + suffix for prefix in _PREFIXES for suffix in ("", *suffixes))
    summary = f"Recognise TensorFlow's {op.name}."
    return Rule(f"tensorflow-{name}", summary, Stage.RECOGNIZE, roots, apply, evaluate)


RULES = [
    _recognizer("sparse-fill-empty-rows", SPARSE_FILL_EMPTY_ROWS),
    _recognizer("sparse-to-dense", SPARSE_TO_DENSE),
    _recognizer("sparse-reshape", SPARSE_RESHAPE),
    _recognizer("sparse-segment-sum", SPARSE_SEGMENT_SUM, "WithNumSegments"),
    _recognizer("sparse-segment-mean", SPARSE_SEGMENT_MEAN, "WithNumSegments"),
    _recognizer("sparse-segment-sqrt-n", SPARSE_SEGMENT_SQRT_N, "WithNumSegments"),
]

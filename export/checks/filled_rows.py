"""tf2onnx's SparseFillEmptyRows, which puts the filled rows last."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from opwright.export.checks.warning import ExportWarning
from opwright.graph.matching import made_by
from opwright.models.graphs import describe, op_name

_KEEPING_ORDER = ("Cast", "Identity", "Reshape", "Slice", "Squeeze", "Unsqueeze")
# tf2onnx's segment reductions sort their rows with TopK.
_BLIND_TO_ORDER = ("ReduceMax", "Shape", "TopK")


def unordered_rows(nodes: Sequence[ir.Node]) -> Iterator[ExportWarning]:
    for node in nodes:
        if op_name(node) == "Concat" and _appends_empty_rows(node) and _order_matters(node):
            yield ExportWarning(
                "unordered-rows",
                describe(node),
                "it is tf2onnx's SparseFillEmptyRows, which appends the filled rows at the end, "
                "where TensorFlow returns them in row order",
                "Convert the model again with `--custom-ops SparseFillEmptyRows`, then run "
                "`opwright rewrite` on it.",
            )


def _appends_empty_rows(concat: ir.Node) -> bool:
    node: ir.Node | None = concat
    for position, op in ((-1, "Pad"), (0, "Unsqueeze"), (0, "Compress"), (1, "ScatterElements")):
        node = node and made_by(node.inputs[position], op)
    return node is not None and made_by(node.inputs[1], "Unique") is not None


def _order_matters(node: ir.Node) -> bool:
    if op_name(node) not in (*_KEEPING_ORDER, "Concat"):
        return op_name(node) not in _BLIND_TO_ORDER
    result = node.outputs[0]
    return result.is_graph_output() or any(map(_order_matters, result.consumers()))

"""Our ops, and users' own, in standard ONNX."""

from collections.abc import Sequence

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.models.graphs import attribute_values
from opwright.ops import catalog
from opwright.ops.record import Op
from opwright.rewrites.engine.rule import ANY_OP, Replacement, Site, Stage, rule


def decomposition_of(
    g: Builder, node: ir.Node, op: Op, inputs: Sequence[Value | None]
) -> list[Value]:
    assert op.decompose is not None
    keywords = op.keywords(attribute_values(node), len(node.outputs))
    try:
        return op.as_outputs(op.decompose(g, *op.padded(inputs), **keywords))[: len(node.outputs)]
    except ValueError as error:
        raise Decline(str(error)) from error


@rule(Stage.LOWER, ANY_OP)
def decompose(g: Site, node: ir.Node) -> Replacement:
    """Replace a custom op with its decomposition."""
    op = catalog.find(node.domain, node.op_type)
    return decomposition_of(g, node, op, node.inputs) if op and op.decompose else None

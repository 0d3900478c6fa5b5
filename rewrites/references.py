"""The NumPy meaning of every node that is not standard ONNX."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from opwright.models.graphs import attribute_values, op_name
from opwright.models.interpreter import NodeReference
from opwright.ops import catalog
from opwright.rewrites.rule import all_rules


def find_reference(node: ir.Node) -> NodeReference | None:
    if catalog.find(node.domain, node.op_type):
        return _evaluate_op
    return _foreign_references().get(op_name(node))


def _evaluate_op(node: ir.Node, inputs: Sequence[Any]) -> Sequence[Any]:
    op = catalog.find(node.domain, node.op_type)
    assert op is not None
    return op.evaluate(inputs, op.keywords(attribute_values(node), len(node.outputs)))


@functools.cache
def _foreign_references() -> dict[str, NodeReference]:
    return {root: rule.reference for rule in all_rules() if rule.reference for root in rule.roots}

"""The NumPy meaning of every node that is not standard ONNX."""

import functools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from opwright.models.graphs import attribute_values, op_name
from opwright.models.interpreter import NodeReference
from opwright.ops import catalog
from opwright.rewrites.engine.discovery import all_rules
from opwright.rewrites.engine.rule import Rule, users_rules


def find_reference(node: ir.Node) -> NodeReference | None:
    if catalog.find(node.domain, node.op_type):
        return _evaluate_op
    return _foreign_references(*users_rules.values()).get(op_name(node))


def _evaluate_op(node: ir.Node, inputs: Sequence[Any]) -> Sequence[Any]:
    op = catalog.find(node.domain, node.op_type)
    assert op is not None
    return op.evaluate(inputs, op.keywords(attribute_values(node), len(node.outputs)))


@functools.cache
def _foreign_references(*users: Rule) -> dict[str, NodeReference]:
    """Made again when users have defined more rules. Theirs win over the built-in ones."""
    return {
        root: rule.reference for rule in all_rules()[::-1] if rule.reference for root in rule.roots
    }

"""What a runtime's quirks are written with: the faults of ops for which it has a kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir

from opwright.graph.facts import Facts, shape_of
from opwright.rewrites.targets.objections import Objection

EVERY_OP = ()


class Quirk(NamedTuple):
    ops: tuple[str, ...]
    applies: Callable[..., bool]
    """Takes the node, and then the facts if `reads_facts` is set."""
    objection: Objection
    reads_facts: bool = False
    is_missing_kernel: bool = False
    """Whether it is excused as a missing kernel is: if the node is folded or expanded."""

    def holds(self, node: ir.Node, facts: Facts) -> bool:
        return self.applies(node, facts) if self.reads_facts else self.applies(node)


def input_at(node: ir.Node, position: int) -> ir.Value | None:
    return node.inputs[position] if position < len(node.inputs) else None


def rank_of(value: ir.Value | None) -> int | None:
    shape = None if value is None else shape_of(value)
    return None if shape is None else len(shape)


def attribute_of(node: ir.Node, name: str) -> Any:
    return node.attributes[name].value if name in node.attributes else None


def size_at(value: ir.Value | None, axis: int) -> int | None:
    shape = (None if value is None else shape_of(value)) or ()
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) else None


def gives_causal_scores(node: ir.Node) -> bool:
    is_asked_for = len(node.outputs) > 3 and attribute_of(node, "qk_matmul_output_mode") == 2
    return is_asked_for and bool(attribute_of(node, "is_causal"))

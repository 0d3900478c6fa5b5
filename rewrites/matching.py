"""Looking backwards from a node, for rules."""

import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name
from opwright.ops.graph.builder import Decline, Value


def operands(node: ir.Node, count: int) -> list[Value]:
    """The first `count` inputs, which must all be there."""
    present = [value for value in node.inputs[:count] if value is not None]
    if len(present) < count:
        raise Decline(f"it needs {count} inputs")
    return present


def made_by(value: Value | None, *ops: str) -> ir.Node | None:
    """The node that makes `value`, if it is one of `ops`."""
    producer = None if value is None else value.producer()
    return producer if producer is not None and op_name(producer) in ops else None


def bare_mask(mask: Value) -> tuple[Value, bool]:
    """A mask without the Not and no-op Cast nodes on top of it, and whether they inverted it."""
    is_inverted = False
    while (node := made_by(mask, "Not", "Cast", "Identity")) is not None:
        (source,) = operands(node, 1)
        if element_type(source) != dtypes.BOOL:
            break
        mask, is_inverted = source, is_inverted != (node.op_type == "Not")
    return mask, is_inverted

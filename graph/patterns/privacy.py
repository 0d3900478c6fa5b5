"""Whether anything else reads a value. If so, a fusion would have to compute it twice."""

from collections.abc import Collection

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.models.graphs import describe


def why_shared(value: Value, what: str, insiders: Collection[ir.Node] | None = None) -> str | None:
    """None if only `insiders` read the value or, without those, if it is read only once."""
    if value.is_graph_output():
        return f"the graph gives {what} as an output"
    # A node that a rule has only just written is in no graph yet.
    readers = [use.node for use in value.uses() if use.node.graph is not None]
    if insiders is None:
        return f"{' and '.join(map(describe, readers))} read {what}" if readers[1:] else None
    others = (reader for reader in readers if reader not in insiders)
    return next((f"{describe(reader)} also reads {what}" for reader in others), None)


def is_private(value: Value) -> bool:
    return why_shared(value, "it") is None


def require_private(value: Value, what: str) -> None:
    if reason := why_shared(value, what):
        raise Decline(reason)

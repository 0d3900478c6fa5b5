"""Sequences whose pieces can be named."""

import onnx_ir as ir

from opwright.ops.graph.builder import Decline
from opwright.rewrites.matching import made_by, operands
from opwright.rewrites.rule import Replacement, Site, Stage, rule


@rule(Stage.RECOGNIZE, "SequenceAt")
def read_named_piece(g: Site, node: ir.Node) -> Replacement:
    """Read a piece directly instead of through the sequence that was built from it."""
    sequence, position = operands(node, 2)
    if (construct := made_by(sequence, "SequenceConstruct")) is None:
        return None
    index, pieces = g.known(position), construct.inputs
    if not isinstance(index, int) or not -len(pieces) <= index < len(pieces):
        raise Decline(f"position {index} is outside a sequence of {len(pieces)}")
    return pieces[index]

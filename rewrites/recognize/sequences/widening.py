"""ONNX has no sequences of bfloat16, so those that must stay hold float32 instead."""

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import made_by, operands
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.recognize.sequences import cuts
from opwright.rewrites.recognize.sequences.loops import LoopPieces

_MAKERS = ("SplitToSequence", "SequenceConstruct")


@rule(Stage.LOWER, "ConcatFromSequence", "SequenceAt", "SequenceLength")
def sequence_widen(g: Site, node: ir.Node) -> Replacement:
    """Read a sequence of bfloat16 from a copy that is built in float32."""
    (sequence,) = operands(node, 1)
    if element_type(sequence) != dtypes.BFLOAT16:
        return None
    result = _again(g, node, _widened(g, sequence))
    return result if node.op_type == "SequenceLength" else g.cast(result, dtypes.BFLOAT16)


def _widened(g: Builder, sequence: Value) -> Value:
    edits = []
    while (edit := made_by(sequence, "SequenceInsert", "SequenceErase")) is not None:
        edits.append(edit)
        (sequence,) = operands(edit, 1)
    source = sequence.producer()
    if source is not None and op_name(source) in _MAKERS:
        wide = _again(g, source, g.cast(operands(source, 1)[0], dtypes.FLOAT32))
    elif made_by(sequence, "SequenceEmpty"):
        wide = g.SequenceEmpty()
    elif (pieces := LoopPieces.of(source)) is not None and pieces.is_repeatable():
        wide = cuts.collect(
            g,
            pieces.count(g),
            dtypes.FLOAT32,
            lambda body, turn: body.cast(pieces.on_turn(body, turn), dtypes.FLOAT32),
        )
    else:
        raise Decline(f"{sequence.name!r} cannot be built in float32")
    for edit in reversed(edits):
        wide = _again(g, edit, wide)
    return wide


def _again(g: Builder, node: ir.Node, first: Value) -> Value:
    """The node with another first input, and with its other inputs widened."""
    rest = [
        g.cast(value, dtypes.FLOAT32) if value and element_type(value) == dtypes.BFLOAT16 else value
        for value in node.inputs[1:]
    ]
    return g.emit("", node.op_type, [first, *rest], list(node.attributes.values()), 1)[0]

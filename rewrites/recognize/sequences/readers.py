"""Reading a sequence without building it."""

from collections.abc import Sequence

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import integer_in, made_by, operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.recognize.sequences.lists import named_pieces
from opwright.rewrites.recognize.sequences.loops import LoopPieces, appended_by
from opwright.rewrites.recognize.sequences.splits import SplitPieces


def computed_pieces(g: Builder, sequence: Value) -> SplitPieces | LoopPieces:
    if (split := made_by(sequence, "SplitToSequence")) is not None:
        return SplitPieces.of(g, split)
    if (pieces := LoopPieces.of(sequence.producer())) is not None and pieces.is_repeatable():
        return pieces
    raise Decline(f"the pieces of {sequence.name!r} are not known until the model runs")


@rule(Stage.RECOGNIZE, "SequenceAt")
def sequence_read(g: Site, node: ir.Node) -> Replacement:
    """Read a piece directly instead of through its sequence."""
    sequence, position = operands(node, 2)
    index = integer_in(position)
    while index is not None and index < 0 and (last := appended_by(sequence.producer())):
        if index == -1:
            return last
        (sequence,) = operands(made_by(sequence, "SequenceInsert") or node, 1)
        index += 1
    if (pieces := named_pieces(sequence)) is None:
        return computed_pieces(g, sequence).piece(g, position if index is None else g.const(index))
    if index is None:
        if sequence.graph is not node.graph:  # the Loop around it may still be unrolled
            raise Decline("the position varies")
        return _choose(g, pieces, position)
    if not -len(pieces) <= index < len(pieces):
        raise Decline(f"position {index} is outside a sequence of {len(pieces)}")
    return pieces[index]


def _choose(g: Builder, pieces: Sequence[Value], position: Value) -> Value:
    """The piece at a run-time index: concatenate all the pieces, and slice that one out."""
    if len({g.rank(piece) for piece in pieces}) != 1:
        raise Decline("the position varies, and the pieces differ in rank")
    g.require_opset(14)  # for a Reshape to an empty shape
    flat, index = [g.Reshape(piece, [-1]) for piece in pieces], g.vector(position)
    sizes = g.Concat(*(g.size(piece, 0) for piece in flat), axis=0)
    stop = g.Gather(g.CumSum(sizes, 0), index)
    chosen = g.Slice(g.Concat(*flat, axis=0), g.Sub(stop, g.Gather(sizes, index)), stop, [0])
    return g.reshape(chosen, g.Gather(g.stack(list(map(g.Shape, pieces)), 0), g.scalar(position)))


@rule(Stage.RECOGNIZE, "SequenceLength")
def sequence_length(g: Site, node: ir.Node) -> Replacement:
    """Count the pieces of a sequence without building it."""
    (sequence,) = operands(node, 1)
    if (pieces := named_pieces(sequence)) is not None:
        return g.const(len(pieces), dtypes.INT64)
    return g.scalar(computed_pieces(g, sequence).count(g))


@rule(Stage.RECOGNIZE, "ConcatFromSequence")
def sequence_concat(g: Site, node: ir.Node) -> Replacement:
    """Join the pieces of a list with Concat."""
    (sequence,) = operands(node, 1)
    axis, stacks = node.attributes.get_int("axis", 0), node.attributes.get_int("new_axis", 0)
    if pieces := named_pieces(sequence):
        return g.stack(pieces, axis) if stacks else g.Concat(*pieces, axis=axis)
    if (source := made_by(sequence, "SplitToSequence")) is not None:
        split = SplitPieces.of(g, source)
        order = list(range(g.rank(split.x)))
        if split.drops_axis and stacks and -len(order) <= axis < len(order):
            order.insert(axis % len(order), order.pop(split.axis))
            return g.Transpose(split.x, perm=order)
        if (
            not split.drops_axis
            and not stacks
            and split.axis - axis in (0, len(order), -len(order))
        ):
            return split.x
    raise Decline("the number of pieces to join varies")

"""Sequences that are put together piece by piece."""

from collections.abc import Sequence

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import integer_in, is_size_of, made_by, operands, same_integer
from opwright.models.graphs import op_name
from opwright.ops.shapes import END
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.recognize.sequences import cuts, loops

_EDITS = ("SequenceInsert", "SequenceErase")


def named_pieces(sequence: Value) -> Sequence[Value] | None:
    """The tensors in a sequence, if each is a value of the graph."""
    edits = []
    while (edit := made_by(sequence, *_EDITS)) is not None:
        edits.append(edit)
        (sequence,) = operands(edit, 1)
    if (start := made_by(sequence, "SequenceConstruct", "SequenceEmpty")) is None:
        return None
    first: Sequence[Value] = start.inputs  # type: ignore[assignment]
    if not edits:
        return first
    pieces = list(first)
    for edit in reversed(edits):
        is_insert = edit.op_type == "SequenceInsert"
        last = len(pieces) - 1 + is_insert
        position, *_ = (*edit.inputs[1 + is_insert :], None)
        if (index := last if position is None else integer_in(position)) is None:
            return None
        if not -len(pieces) <= index <= last or last < 0:
            raise Decline(f"position {index} is outside a sequence of {len(pieces)}")
        if is_insert:
            pieces.insert(index, operands(edit, 2)[1])
        else:
            del pieces[index]
    return pieces


@rule(Stage.RECOGNIZE, "SequenceInsert")
def sequence_of_slices(g: Site, node: ir.Node) -> Replacement:
    """Recognise tensor_split in a Loop of slices that is followed by the last slice."""
    loop = made_by(node.inputs[0], "Loop")
    if loop is None or not loops.awaits_last_slice(loop):
        return None
    pieces = loops.LoopPieces.of(loop)
    assert pieces is not None
    is_counted = integer_in(pieces.limit) is not None
    found = _tensor_split_in(g, pieces, operands(node, 2)[1])
    if found is not None and (is_counted or node.outputs[0].uses()):
        return cuts.tensor_split(g, *found)
    return g.SequenceInsert(*loops.unroll(g, loop), node.inputs[1]) if is_counted else None


def _tensor_split_in(
    g: Builder, pieces: loops.LoopPieces, last: Value
) -> tuple[Value, Value, int] | None:
    head, tail = pieces.as_slices(), loops.plain_slice(last)
    if head is None or tail is None:
        return None
    (x, edges, axis), (source, start, stop, last_axis) = head, tail
    if source is not x or last_axis != axis:
        return None
    if integer_in(stop) != END and not is_size_of(stop, x, axis):
        return None
    if (known := g.constant(edges)) is not None:
        found = (0, integer_in(start), integer_in(pieces.limit))
        is_match = known.size and (known[0], known[-1], known.size - 1) == found
        return (x, g.const(known[1:]), axis) if is_match else None
    joined, read = made_by(edges, "Concat"), made_by(same_integer(start), "Gather")
    if joined is None or read is None or len(joined.inputs) != 2:
        return None
    zero, indices = operands(joined, 2)
    is_match = (
        integer_in(zero) == 0
        and read.inputs[0] is edges
        and integer_in(read.inputs[1]) == -1
        and is_size_of(pieces.limit, indices, 0)
    )
    return (x, indices, axis) if is_match else None


@rule(Stage.RECOGNIZE, *_EDITS)
def sequence_edit(g: Site, node: ir.Node) -> Replacement:
    """Name the pieces of a list that is built by inserting and erasing."""
    (result,) = node.outputs
    # Wait for the last edit of a chain. Otherwise a list of n pieces is written n times.
    if any(op_name(use.node) in _EDITS for use in result.uses()):
        return None
    pieces = named_pieces(result)
    return g.SequenceConstruct(*pieces) if pieces else None


@rule(Stage.RECOGNIZE, "Identity")
def sequence_identity(g: Site, node: ir.Node) -> Replacement:
    """Let readers see through a copy of a sequence."""
    (source,), (result,) = operands(node, 1), node.outputs
    if not isinstance(source.type, ir.SequenceType):
        return None
    if not result.is_graph_output():
        return source
    # Identity takes sequences only from opset 14 on.
    pieces = named_pieces(source) if result.uses() or g.opset < 14 else None
    return g.SequenceConstruct(*pieces) if pieces else None


@rule(Stage.RECOGNIZE, "SequenceMap")
def sequence_map(g: Site, node: ir.Node) -> Replacement:
    """Apply the body of a SequenceMap to each named piece."""
    given = operands(node, len(node.inputs))
    first = named_pieces(given[0]) or ()
    columns = [
        named_pieces(each) or () if isinstance(each.type, ir.SequenceType) else [each] * len(first)
        for each in given
    ]
    if not first or any(len(column) != len(first) for column in columns):
        raise Decline("the number of pieces varies")
    body = loops.body_of(node)
    rows = [g.inline(body, row) for row in zip(*columns, strict=True)]
    return [g.SequenceConstruct(*column) for column in zip(*rows, strict=True)]

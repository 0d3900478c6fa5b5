"""Loops that build a sequence or walk over one."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.facts import constant_of
from opwright.graph.matching import integer_in, made_by, same_integer
from opwright.models import dtypes
from opwright.models.graphs import element_type, nested_graphs, op_name
from opwright.models.interpreter import turn_shape
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.recognize.sequences import cuts

MOST_UNROLLED_NODES = 8192


def body_of(loop: ir.Node) -> ir.Graph:
    return loop.attributes["body"].as_graph()


def appended_by(node: ir.Node | None) -> Value | None:
    """The tensor that a SequenceInsert puts at the end."""
    if node is None or op_name(node) != "SequenceInsert" or any(node.inputs[2:]):
        return None
    return node.inputs[1]


def _runs_to_its_limit(loop: ir.Node) -> bool:
    def is_true(value: Value | None) -> bool:
        return (known := constant_of(value)) is not None and bool(known.all())

    limit, condition, *_ = (*loop.inputs, None, None)
    body = body_of(loop)
    goes_on = is_true(body.outputs[0]) or same_integer(body.outputs[0]) is body.inputs[1]
    return limit is not None and (condition is None or is_true(condition)) and goes_on


def _run_turn(g: Builder, loop: ir.Node, turn: Value, carried: list[Value | None]) -> list[Value]:
    body = body_of(loop)
    turn = g.vector(turn) if turn_shape(body) else g.scalar(turn)
    going = g.const(np.full((1,) * len(body.inputs[1].shape or ()), True))
    return g.inline(body, [turn, going, *carried])[1:]


@dataclass(frozen=True)
class LoopPieces:
    """The pieces from a Loop that appends one on each turn, and whose turns are independent."""

    loop: ir.Node
    limit: Value
    appended: Value

    @classmethod
    def of(cls, loop: ir.Node | None) -> "LoopPieces | None":
        if (
            loop is None
            or op_name(loop) != "Loop"
            or (len(loop.inputs), len(loop.outputs)) != (3, 1)
        ):
            return None
        body, (limit, _, start) = body_of(loop), loop.inputs
        insert = body.outputs[1].producer()
        if limit is None or (appended := appended_by(insert)) is None:
            return None
        only_appends = [use.node for use in body.inputs[2].uses()] == [insert]
        is_plain = only_appends and not body.outputs[1].uses() and _runs_to_its_limit(loop)
        return cls(loop, limit, appended) if is_plain and made_by(start, "SequenceEmpty") else None

    def count(self, g: Builder) -> Value:
        limit = g.vector(self.limit)
        return g.Mul(limit, g.cast(g.Greater(limit, 0), dtypes.INT64))

    def piece(self, g: Builder, position: Value) -> Value:
        return self.on_turn(g, cuts.checked_index(g, position, self.count(g)))

    def on_turn(self, g: Builder, turn: Value) -> Value:
        (sequence,) = _run_turn(g, self.loop, turn, [self.loop.inputs[2]])
        appended = appended_by(sequence.producer())
        assert appended is not None
        return appended

    def is_repeatable(self) -> bool:
        """Whether two readers that each compute a piece get the same one."""
        ops = {node.op_type for graph in nested_graphs(body_of(self.loop)) for node in graph}
        return not any(
            op.startswith(("Random", "Multinomial", "Bernoulli", "Dropout")) for op in ops
        )

    def as_slices(self) -> tuple[Value, Value, int] | None:
        """x, edges and the axis, if piece i is x from edges[i] to edges[i + 1]."""
        if (found := plain_slice(self.appended)) is None:
            return None
        x, start, stop, axis = found
        body = body_of(self.loop)
        first, second = (made_by(same_integer(bound), "Gather") for bound in (start, stop))
        if first is None or second is None or (edges := first.inputs[0]) is None:
            return None
        step = made_by(same_integer(second.inputs[1]), "Add")
        is_match = (
            second.inputs[0] is edges
            and len(edges.shape or ()) == 1
            and body not in (x.graph, edges.graph)
            and same_integer(first.inputs[1]) is body.inputs[0]
            and step is not None
            and same_integer(step.inputs[0]) is body.inputs[0]
            and integer_in(step.inputs[1]) == 1
        )
        return (x, edges, axis) if is_match else None


def plain_slice(value: Value | None) -> tuple[Value, Value, Value, int] | None:
    """The tensor, the start, the stop and the axis of a Slice along one axis."""
    if (node := made_by(value, "Slice")) is None:
        return None
    x, start, stop, axes, steps, *_ = (*node.inputs, None, None, None, None)
    if x is None or start is None or stop is None or (axis := integer_in(axes)) is None:
        return None
    return (x, start, stop, axis) if steps is None or integer_in(steps) == 1 else None


def unroll(g: Builder, loop: ir.Node) -> list[Value]:
    if not _runs_to_its_limit(loop):
        raise Decline("the loop may stop early, so the number of pieces varies")
    if (turns := integer_in(loop.inputs[0])) is None:
        raise Decline("the number of pieces follows the loop's number of turns, which varies")
    body = body_of(loop)
    if turns * sum(map(len, nested_graphs(body))) > MOST_UNROLLED_NODES:
        raise Decline(f"writing out its {turns} turns would take over {MOST_UNROLLED_NODES} nodes")
    carried, rows = list(loop.inputs[2:]), []
    for turn in range(turns):
        results = _run_turn(g, loop, g.const(turn), carried)
        carried = [*results[: len(carried)]]
        rows.append(results[len(carried) :])
    scanned = [g.stack(column, 0) for column in zip(*rows, strict=True)]
    return [value for value in (*carried, *scanned) if value is not None]


def awaits_last_slice(loop: ir.Node) -> bool:
    """Whether this may be the start of a tensor_split, which is recognised at its last piece."""
    pieces, sequence = LoopPieces.of(loop), loop.outputs[0]
    if pieces is None or pieces.as_slices() is None or sequence.is_graph_output():
        return False
    readers = [use.node for use in sequence.uses()]
    return len(readers) == 1 and readers[0].graph is loop.graph and bool(appended_by(readers[0]))


@rule(Stage.RECOGNIZE, "Loop")
def sequence_loop(g: Site, node: ir.Node) -> Replacement:
    """Unroll a Loop that builds or reads a sequence, if its trip count is known."""
    inner = (each for graph in nested_graphs(body_of(node)) for each in graph)
    if not any(
        op_name(each) in ("SequenceAt", "SequenceInsert", "SequenceErase") for each in inner
    ):
        return None
    if awaits_last_slice(node) and integer_in(node.inputs[0]) is not None:
        return None
    pieces = LoopPieces.of(node) if integer_in(node.inputs[0]) is None else None
    if pieces is not None and element_type(node.inputs[2]) != (dtype := g.dtype(pieces.appended)):
        return cuts.collect(g, pieces.count(g), dtype, pieces.on_turn)  # from a list of that dtype
    return unroll(g, node)

"""Slices that turn out to be the pieces of one split, once their bounds are constants."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.facts import shape_of
from opwright.graph.inference import constant_integers
from opwright.models.graphs import op_name
from opwright.rewrites.engine.rule import Site, graph_pass

# The start, the size and the result of each Slice, in order.
Pieces = list[tuple[int, int, Value]]


def _splits(graph: ir.Graph) -> Iterator[tuple[Value, int, Pieces]]:
    """Each tensor and axis whose Slices cover it exactly once."""
    found: dict[tuple[Value, int, int], Pieces] = defaultdict(list)
    for node in graph:
        if op_name(node) != "Slice" or not node.inputs or (x := node.inputs[0]) is None:
            continue
        starts, ends = constant_integers(node, 1, "starts"), constant_integers(node, 2, "ends")
        axes, shape = constant_integers(node, 3, "axes", [0]), shape_of(x)
        is_plain = starts and ends and axes and constant_integers(node, 4, "steps", [1]) == [1]
        if not is_plain or len(starts) > 1 or not shape or not -len(shape) <= axes[0] < len(shape):
            continue
        if isinstance(length := shape[axes[0]], int):
            piece = range(length)[starts[0] : ends[0]]
            found[x, axes[0] % len(shape), length].append(
                (piece.start, len(piece), node.outputs[0])
            )
    for (x, axis, length), pieces in found.items():
        pieces.sort(key=lambda piece: piece[:2])
        edges = [0, *(start + size for start, size, _ in pieces)]
        if len(pieces) > 1 and edges == [*(start for start, _, _ in pieces), length]:
            yield x, axis, pieces


def _first_slice(graph: ir.Graph) -> ir.Node | None:
    return next((pieces[0][2].producer() for _, _, pieces in _splits(graph)), None)


@graph_pass(_first_slice)
def join_slices(g: Site, start: ir.Node) -> Mapping[Value, Value]:
    """With --static, write Slices that cover an axis exactly once as one Split."""
    replacements: dict[Value, Value] = {}
    for x, axis, pieces in _splits(g.facts.model.graph):
        _, sizes, slices = zip(*pieces, strict=True)
        results = g.split(replacements.get(x, x), list(sizes), axis, len(sizes))
        if not g.target.objection(g.nodes[-1], g.facts):
            replacements.update(zip(slices, results, strict=True))
    if not replacements:
        raise Decline(f"{g.target.name} cannot run that Split")
    return replacements

"""Lists that come out of an If."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from opwright.graph import removal
from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.facts import is_sequence
from opwright.models.graphs import subgraphs
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.recognize.sequences.lists import named_pieces


@rule(Stage.RECOGNIZE, "If")
def sequence_branch(g: Site, node: ir.Node) -> Replacement:
    """Give an If an output for each piece of a list that is as long in both of its branches."""
    columns = zip(*(body.outputs for body in subgraphs(node)), strict=True)
    counts = [_shared_count(results) for results in columns]
    if not any(counts):
        if any(map(is_sequence, node.outputs)):
            raise Decline("the number of pieces varies with the branch that is taken")
        return None
    branches = {
        name: _spread(g, node.attributes[name].as_graph(), counts)
        for name in ("then_branch", "else_branch")
    }
    total = sum(count or 1 for count in counts)
    results = iter(g.multi("If", total, node.inputs[0], **branches))
    return [
        g.SequenceConstruct(*itertools.islice(results, count)) if count else next(results)
        for count in counts
    ]


def _shared_count(results: Sequence[Value]) -> int:
    """The length that both lists have. 0 for tensors, and if the lengths differ or vary."""
    counts = {len(named_pieces(result) or ()) for result in results}
    return counts.pop() if len(counts) == 1 else 0


def _spread(g: Builder, branch: ir.Graph, counts: Sequence[int]) -> ir.Graph:
    body, outputs = Builder(g.facts, "branch"), []
    for result, count in zip(body.inline(branch, []), counts, strict=True):
        pieces = (named_pieces(result) or ()) if count else [result]
        outputs += [body.Identity(piece) for piece in pieces]
    graph = ir.Graph([], outputs, nodes=body.nodes, name=branch.name)
    removal.remove_unread(body.nodes)
    return graph

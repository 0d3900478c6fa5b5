"""Signs that an exporter or a quantizer changed a model's meaning before any rewrite saw it."""

from collections.abc import Iterator

import onnx_ir as ir

from opwright.models.graphs import subgraphs
from opwright.ops.graph.facts import Facts
from opwright.rewrites.faults.fault import Fault
from opwright.rewrites.faults.filled_rows import unordered_rows
from opwright.rewrites.faults.quantization import ruined_scales
from opwright.rewrites.faults.splits import faulty_splits

__all__ = ["Fault", "find_faults"]


def find_faults(model: ir.Model) -> list[Fault]:
    """Warnings about a model as it was loaded. The model is left as it is."""
    model = model.clone()
    facts = Facts(model)
    nodes = list(_inferred(facts, model.graph, None))
    return [*faulty_splits(nodes, model), *unordered_rows(nodes), *ruined_scales(nodes)]


def _inferred(facts: Facts, graph: ir.Graph, owner: ir.Node | None) -> Iterator[ir.Node]:
    facts.enter(graph, owner)
    for node in graph:
        for body in subgraphs(node):
            yield from _inferred(facts, body, node)
        facts.infer(node)
        yield node

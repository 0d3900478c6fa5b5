"""A copy of a model with every type and shape that can be inferred."""

import onnx_ir as ir

from opwright.models.graphs import subgraphs
from opwright.ops.graph.facts import Facts
from opwright.rewrites import plan


def infer_everything(model: ir.Model) -> Facts:
    """Annotates `model` itself, until the caller asks the facts to restore it."""
    plan.import_opsets(model)
    facts = Facts(model)

    def sweep(graph: ir.Graph, owner: ir.Node | None) -> None:
        facts.enter(graph, owner)
        for node in graph:
            for body in subgraphs(node):
                sweep(body, node)
            facts.infer(node)

    sweep(model.graph, None)
    return facts

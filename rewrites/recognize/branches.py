"""Control flow that always goes the same way."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule


@rule(Stage.RECOGNIZE, "If")
def fold_if(g: Site, node: ir.Node) -> Replacement:
    """Replace an If whose condition is known with the branch that it takes."""
    condition = g.constant(operands(node, 1)[0])
    if condition is None or condition.size != 1:
        return None
    return g.inline(node.attributes["then_branch" if condition else "else_branch"].as_graph(), [])

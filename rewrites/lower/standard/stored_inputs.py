"""For a runtime that folds nothing itself, and wants some inputs stored in the file."""

import onnx_ir as ir

from opwright.graph.matching import made_by
from opwright.graph.schemas import FORMER_ATTRIBUTES
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule

_REDUCTIONS = [op for op in FORMER_ATTRIBUTES if op.startswith("Reduce")]


@rule(Stage.LOWER, *_REDUCTIONS, "STFT")
def store_known_inputs(g: Site, node: ir.Node) -> Replacement:
    """Give a node constants in place of the nodes that compute its known axes or sizes."""
    inputs = list(node.inputs)
    for position, value in enumerate(inputs[1:], 1):
        is_computed = value and value.producer() and not made_by(value, "Constant")
        if is_computed and (known := g.constant(value)) is not None:
            inputs[position] = g.const(known)
    if not g.nodes:
        return None
    (result,) = g.emit("", node.op_type, inputs, list(node.attributes.values()), 1)
    return None if g.target.objection(g.nodes[-1], g.facts) else result

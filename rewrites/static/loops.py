"""Loops whose number of turns is known."""

import onnx_ir as ir

from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.recognize.sequences.loops import unroll


@rule(Stage.LOWER, "Loop", order=Order.LATE)
def unroll_loop(g: Site, node: ir.Node) -> Replacement:
    """Write out the turns of a Loop, if their number is known."""
    return unroll(g, node)

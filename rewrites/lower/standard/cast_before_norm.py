"""Keeping onnxruntime's layer norm fusion away from a Cast that it mishandles."""

import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.rewrites.engine.rule import Order, Site, Stage, rule
from opwright.rewrites.targets.runtimes.onnxruntime.quirks import is_swallowed_by_a_layer_norm


@rule(Stage.LOWER, "Cast", order=Order.FIRST)
def separate_cast_from_norm(g: Site, node: ir.Node) -> Value | None:
    """Put a copy between a Cast and a spelled-out layer norm, so that they are not fused."""
    if not is_swallowed_by_a_layer_norm(node):
        return None
    # onnxruntime would remove an Identity.
    return g.Max(g.Cast(node.inputs[0], to=node.attributes["to"].value))

"""Rearrangements whose results are not needed, and that would keep a batch from being packed."""

import onnx_ir as ir

from opwright.graph.matching import made_by, operands
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.attention.logits import unchanged_source


@rule(Stage.FUSE_LATE, "Reshape")
def drop_idle_reshape(g: Site, node: ir.Node) -> Replacement:
    """Drop a Reshape to the shape that its input already has."""
    return unchanged_source(g, node.outputs[0])


@rule(Stage.FUSE_LATE, "Shape")
def shape_without_rearranging(g: Site, node: ir.Node) -> Replacement:
    """Take the sizes of a Transpose or a Reshape that nothing else reads from its source."""
    (source,) = (tensor,) = operands(node, 1)
    if tensor.is_graph_output() or any(use.node.op_type != "Shape" for use in tensor.uses()):
        return None
    while rearranging := made_by(source, "Reshape", "Transpose"):
        (source,) = operands(rearranging, 1)
    known = g.shape(source) or ()
    dims = (g.shape(tensor) or ())[
        node.attributes.get_int("start") : node.attributes.get_int("end")
    ]
    is_known = all(isinstance(dim, int) or (dim is not None and dim in known) for dim in dims)
    if source is tensor or not dims or not is_known:
        return None
    sizes = [[dim] if isinstance(dim, int) else g.size(source, known.index(dim)) for dim in dims]
    return g.Concat(*sizes, axis=0)

"""Removing needless Reshapes and Transposes, which would keep a batch from being packed."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.graph.patterns import is_no_op, look_through
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule


@rule(Stage.FUSE_LATE, "Reshape")
def drop_idle_reshape(g: Site, node: ir.Node) -> Replacement:
    """Drop a Reshape to the shape that its input already has."""
    return node.inputs[0] if is_no_op(node) else None


@rule(Stage.FUSE_LATE, "Shape")
def shape_without_rearranging(g: Site, node: ir.Node) -> Replacement:
    """If only the sizes of a Transpose or a Reshape are read, take them from its input."""
    (tensor,) = operands(node, 1)
    if tensor.is_graph_output() or any(use.node.op_type != "Shape" for use in tensor.uses()):
        return None
    source = look_through(tensor, "Reshape", "Transpose")
    known = g.shape(source) or ()
    dims = (g.shape(tensor) or ())[
        node.attributes.get_int("start") : node.attributes.get_int("end")
    ]
    is_known = all(isinstance(dim, int) or (dim is not None and dim in known) for dim in dims)
    if source is tensor or not dims or not is_known:
        return None
    sizes = [[dim] if isinstance(dim, int) else g.size(source, known.index(dim)) for dim in dims]
    return g.Concat(*sizes, axis=0)

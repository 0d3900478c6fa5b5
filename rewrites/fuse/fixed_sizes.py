"""Sizes that never vary, read from a tensor whose other axes do.

onnxruntime folds a Shape only if every axis is fixed. So it repeats on each run all that follows
from such a size, even if that is only work on weights.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from opwright.graph.matching import made_by, operands
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule


@rule(Stage.FUSE, "Gather", "Shape", "Slice")
def write_fixed_size(g: Site, node: ir.Node) -> Replacement:
    """Write a fixed size as a constant, so that the runtime folds what follows from it."""
    (result,) = node.outputs
    if not (measuring := node if node.op_type == "Shape" else made_by(node.inputs[0], "Shape")):
        return None
    sizes, measured = g.facts.elements_of(result), g.shape(*operands(measuring, 1))
    if not sizes or not _are_fixed(sizes) or _are_fixed(measured or ()):
        return None
    return g.const(np.array(sizes if g.rank(result) else sizes[0], np.int64))


def _are_fixed(sizes: Sequence[object]) -> bool:
    return all(isinstance(size, int) for size in sizes)

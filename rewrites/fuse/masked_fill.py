"""Where with a single value on one side, as MaskedFill."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import bare_mask, operands
from opwright.models import dtypes
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.float16 import is_unrounded

_LONGEST_SHAPE = 16


@rule(Stage.FUSE, "Where")
def fuse_masked_fill(g: Site, node: ir.Node) -> Replacement:
    """Turn a Where that has one value on either side into MaskedFill."""
    condition, chosen, other = operands(node, 3)
    for value, x, is_swapped in ((chosen, other, False), (other, chosen, True)):
        if (scalar := _as_scalar(g, value, (x, condition))) is None:
            continue
        if _is_left_to_the_runtime(g, node):
            raise Decline("it is a constant or a shape, which the runtime folds away")
        if is_unrounded(g, x) or is_unrounded(g, value):
            raise Decline("onnxruntime keeps its float16 operands in float32")
        mask, is_inverted = bare_mask(condition)
        result: Value = g.call(MASKED_FILL, x, mask, scalar, invert=int(is_inverted != is_swapped))
        return result
    return None


def _as_scalar(g: Site, value: Value, others: tuple[Value, Value]) -> Value | None:
    """`value` at rank 0, if it is one element and that leaves the result's shape as it is."""
    shape = g.shape(value)
    if shape is None or any(dim != 1 for dim in shape):
        return None
    if len(shape) > max(len(g.shape(other) or ()) for other in others):
        return None
    return g.Reshape(value, np.zeros(0, np.int64)) if shape else value


def _is_left_to_the_runtime(g: Site, node: ir.Node) -> bool:
    (result,) = node.outputs
    if is_constant(result, g.facts):
        return True
    length = g.dim(result, 0) if len(g.shape(result) or ()) == 1 else None
    is_short = isinstance(length, int) and length <= _LONGEST_SHAPE
    feeds_a_shape = any(
        use.node.op_type in ("Expand", "Reshape") and use.idx for use in result.uses()
    )
    return g.dtype(result) == dtypes.INT64 and is_short and feeds_a_shape

"""A cubic Resize of constant weights, such as a position table, as two small products.

Resizing is linear, and treats each axis on its own. So resizing an identity matrix gives the
matrix that resizes every channel along that axis. Nothing is kept between runs, and so any size
is right, on any host and from any thread.
"""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import made_by
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.linear.weights import contents
from opwright.rewrites.lower.reading import count_to

# A product's cost for each result grows with the table's side, and a Resize's does not.
_LONGEST_SIDE = 128
_FEWEST_CHANNELS = 64
_FIRST_OPSET = 11


@rule(Stage.FUSE, "Resize")
def resize_weights_by_products(g: Site, node: ir.Node) -> Replacement:
    """Resize a constant table to an input's size with two products, which is much faster."""
    table, _, scales, sizes = (*node.inputs, None, None, None)[:4]
    get, target = attribute_values(node).get, sizes or scales
    if not (table and target) or get("mode") != "cubic" or g.opset < _FIRST_OPSET:
        return None
    if not is_constant(table, g.facts) or is_constant(target, g.facts):
        return None
    weights = contents(g, table)
    if weights.dtype not in (dtypes.FLOAT32, dtypes.FLOAT16) or weights.ndim != 4:
        raise Decline("the table is not float32 or float16 of rank 4")
    batch, channels, height, width = weights.shape
    if channels < _FEWEST_CHANNELS or max(height, width) > _LONGEST_SIDE:
        return None
    mapping = get("coordinate_transformation_mode", "")
    is_fitted = get("keep_aspect_ratio_policy", "stretch") != "stretch"
    if mapping.startswith("tf_") or is_fitted or get("axes"):
        raise Decline("it crops, keeps the aspect ratio or names its axes")
    if _leading_numbers(g, target)[:2] != ([batch, channels] if sizes else [1, 1]):
        raise Decline("it is not known to keep the batch and the channels")
    if not np.isfinite(weights).all():
        raise Decline("the table holds a NaN or an infinity, which a product would spread")
    down, across = _matrices(g, node, target, sizes is not None, (height, width))
    channels_last = g.Transpose(g.cast(table, dtypes.FLOAT32), perm=[0, 2, 3, 1])
    rows = g.Reshape(channels_last, [batch, height, width * channels])
    shorter = g.Reshape(g.MatMul(down, rows), [0, 0, width, channels])
    return g.cast(g.Transpose(g.MatMul(across, shorter), perm=[0, 3, 1, 2]), weights.dtype)


def _leading_numbers(g: Site, vector: Value) -> list[float]:
    """The constants that a Concat begins with."""
    numbers: list[float] = []
    for piece in concat.inputs if (concat := made_by(vector, "Concat")) else ():
        if piece is None or not is_constant(piece, g.facts):
            break
        numbers += contents(g, piece).tolist()
    return numbers


def _matrices(
    g: Site, node: ir.Node, target: Value, has_sizes: bool, sides: tuple[int, int]
) -> list[Value]:
    """For the height and for the width: [new size, old size]."""
    matrices = []
    for axis, side in enumerate(sides, 2):
        # With scales, the spare axis is doubled, since onnxruntime only copies if no size changes.
        before, after = np.array([1, side if has_sizes else 1], g.dtype(target)), [2 - has_sizes]
        wanted = g.Concat(before, g.Gather(target, [axis]), after, axis=0)
        identity = g.const(np.eye(side, dtype=np.float32)[None, :, :, None])
        inputs = [identity, *(wanted if each is target else each for each in node.inputs[1:])]
        (resized,) = g.emit("", "Resize", inputs, list(node.attributes.values()), 1)
        matrices.append(g.Transpose(g.Squeeze(g.Gather(resized, 0, axis=3), [0])))
    if has_sizes:
        return matrices
    is_copy = g.And(*(g.Equal(g.size(x, 0), side) for x, side in zip(matrices, sides, strict=True)))
    return [g.Where(is_copy, _identity_like(g, each), each) for each in matrices]


def _identity_like(g: Site, matrix: Value) -> Value:
    rows, columns = (count_to(g, g.size(matrix, axis)) for axis in (0, 1))
    return g.cast(g.Equal(g.Unsqueeze(rows, [1]), columns), dtypes.FLOAT32)

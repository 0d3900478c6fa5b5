"""A product with constant weights, and the additions that follow it, as Linear.

Once attention is fused, these are most of a transformer's time. The weights stay in the file as
they are: standard nodes put them in panels, and onnxruntime folds those when it loads the model.
"""

import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.graphs import attribute_values, element_type
from opwright.ops.graph.builder import Value
from opwright.ops.linear.definition import LINEAR, PANEL_WIDTH
from opwright.rewrites.fuse.attention.logits import is_private
from opwright.rewrites.matching import made_by, operands
from opwright.rewrites.rule import Replacement, Site, Stage, rule

LINEAR_OP = f"{LINEAR.domain}::{LINEAR.name}"
# Below this, the runtime's own product is as fast.
_SMALLEST_SIDE = 256


@rule(Stage.TUNE, "MatMul", "Gemm")
def fuse_linear(g: Site, node: ir.Node) -> Replacement:
    """Run a large float32 product with constant weights on the Linear kernel."""
    (x, weights), get = operands(node, 2), attribute_values(node).get
    if weights.const_value is None or node.graph is not g.facts.model.graph:
        return None
    sizes = weights.const_value.shape.numpy()
    if element_type(weights) != dtypes.FLOAT32 or len(sizes) != 2 or min(sizes) < _SMALLEST_SIDE:
        return None
    depth, columns = sizes[::-1] if get("transB") else sizes
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    is_plain = not get("transA") and get("alpha", 1) == get("beta", 1) == 1
    if columns % PANEL_WIDTH or not is_plain or (bias and g.shape(bias) != (columns,)):
        return None
    if x.const_value is not None or not g.shape(x):
        return None
    if get("transB"):
        panels = g.Transpose(g.Reshape(weights, [-1, PANEL_WIDTH, depth]), perm=[0, 2, 1])
    else:
        panels = g.Transpose(g.Reshape(weights, [depth, -1, PANEL_WIDTH]), perm=[1, 0, 2])
    result: Value = g.call(LINEAR, x, panels, bias)
    return result


@rule(Stage.TUNE, "Add")
def fuse_linear_addend(g: Site, node: ir.Node) -> Replacement:
    """Let Linear add its bias or a residual as it writes its result."""
    left, right = operands(node, 2)
    for product, addend in ((left, right), (right, left)):
        if (linear := made_by(product, LINEAR_OP)) is None or not is_private(product):
            continue
        x, panels, bias, residual = LINEAR.padded(linear.inputs)
        shape, result = g.shape(product) or (None,), None
        if bias is None and residual is None and g.shape(addend) == shape[-1:]:
            result = g.call(LINEAR, x, panels, addend)
        elif residual is None and None not in shape and g.shape(addend) == shape:
            result = g.call(LINEAR, x, panels, bias, addend)
        if result is not None:
            return [result]
    return None

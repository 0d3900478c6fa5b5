"""A product with constant weights, and the additions and rearrangements that follow it, as Linear.

Once attention is fused, these are most of a transformer's time. The weights keep their bytes: a
Transpose puts them in panels, and onnxruntime folds that when it loads the model.
"""

import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import made_by, operands
from opwright.models import data_files, dtypes
from opwright.models.graphs import attribute_values, element_type
from opwright.ops.builtin.linear.definition import LINEAR, PANEL_WIDTH
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.attention.logits import is_private

LINEAR_OP = LINEAR.qualified_name
# Below this, the runtime's own product is as fast.
_SMALLEST_SIDE = 256


@rule(Stage.FUSE_LATE, "MatMul", "Gemm")
def fuse_linear(g: Site, node: ir.Node) -> Replacement:
    """Run a large float32 product with constant weights on the Linear kernel."""
    (x, weights), get = operands(node, 2), attribute_values(node).get
    is_transposed = bool(get("transB"))
    while source := made_by(weights, "Identity", "Transpose"):  # as for weights that are shared
        is_transposed ^= source.op_type == "Transpose" and _swaps_axes(source)
        (weights,) = operands(source, 1)
    if weights.const_value is None or node.graph is not g.facts.model.graph:
        return None
    sizes = weights.const_value.shape.numpy()
    if element_type(weights) != dtypes.FLOAT32 or len(sizes) != 2 or min(sizes) < _SMALLEST_SIDE:
        return None
    depth, columns = sizes[::-1] if is_transposed else sizes
    bias = node.inputs[2] if len(node.inputs) > 2 else None
    is_plain = not get("transA") and get("alpha", 1) == get("beta", 1) == 1
    if columns % PANEL_WIDTH or not is_plain or (bias and g.shape(bias) != (columns,)):
        return None
    if is_constant(x, g.facts) or not g.shape(x):
        return None
    count = columns // PANEL_WIDTH
    if is_transposed:
        panels = g.Transpose(_viewed(g, node, weights, (count, PANEL_WIDTH, depth)), perm=[0, 2, 1])
    else:
        panels = g.Transpose(_viewed(g, node, weights, (depth, count, PANEL_WIDTH)), perm=[1, 0, 2])
    result: Value = g.call(LINEAR, x, panels, bias)
    return result


def _viewed(g: Site, reader: ir.Node, weights: Value, shape: tuple[int, ...]) -> Value:
    """The same bytes in another shape. A Reshape would cost onnxruntime a copy while it loads."""
    is_own = weights is reader.inputs[1] and is_private(weights) and weights.is_initializer()
    if not is_own or weights.const_value is None or weights.is_graph_input():
        return g.Reshape(weights, shape)
    name = g.facts.fresh_name(f"{weights.name}#by_panel")
    view = ir.val(name, const_value=data_files.reshaped(weights.const_value, shape, name))
    g.facts.model.graph.register_initializer(view)
    return view


def _swaps_axes(transpose: ir.Node) -> bool:
    return list(transpose.attributes.get_ints("perm", [1, 0])) == [1, 0]


@rule(Stage.FUSE_LATE, "Add")
def fuse_linear_addend(g: Site, node: ir.Node) -> Replacement:
    """Let Linear add its bias or a residual as it writes its result."""
    left, right = operands(node, 2)
    for product, addend in ((left, right), (right, left)):
        if (linear := _open_linear(product)) is None:
            continue
        x, panels, bias, _ = LINEAR.padded(linear.inputs)
        shape, attributes = g.shape(product) or (None,), attribute_values(linear)
        if None not in shape and g.shape(addend) == shape:
            return [g.call(LINEAR, x, panels, bias, addend, **attributes)]
        if bias is None and not attributes and shape[-1] and g.shape(addend) == shape[-1:]:
            return [g.call(LINEAR, x, panels, addend)]
    return None


@rule(Stage.FUSE_LATE, "Reshape")
def fuse_linear_reshapes(g: Site, node: ir.Node) -> Replacement:
    """Drop the Reshapes that flatten a batch for Gemm, which Linear does not need."""
    (product,), shape = operands(node, 1), g.shape(node.outputs[0]) or (None,)
    if (linear := _open_linear(product)) is None or None in shape:
        return None
    x, panels, bias, _ = LINEAR.padded(linear.inputs)
    unflattened = (*shape[:-1], g.dim(panels, 1))
    while g.shape(x) != unflattened and (reshape := made_by(x, "Reshape")):
        (x,) = operands(reshape, 1)
    if g.shape(x) != unflattened or shape[-1] != g.dim(product, -1):
        return None
    return [g.call(LINEAR, x, panels, bias, **attribute_values(linear))]


@rule(Stage.FUSE_LATE, "Split", TENSOR_SPLIT.qualified_name)
def fuse_linear_split(g: Site, node: ir.Node) -> Replacement:
    """Split Linear's weights, once, instead of its result on every run."""
    (product,), widths = operands(node, 1), [g.dim(piece, -1) for piece in node.outputs]
    if (linear := _open_linear(product)) is None:
        return None
    counts = [width // PANEL_WIDTH for width in widths if isinstance(width, int) and width]
    is_by_columns = node.attributes.get_int("axis", 0) in (-1, g.rank(product) - 1)
    # Pieces that overlap, or that end inside a panel, do not add up.
    if not is_by_columns or [count * PANEL_WIDTH for count in counts] != widths:
        return None
    if sum(counts) * PANEL_WIDTH != g.dim(product, -1):
        return None
    x, panels, bias, _ = LINEAR.padded(linear.inputs)
    biases = g.split(bias, widths, 0, len(widths)) if bias else [None] * len(widths)
    pieces = zip(g.split(panels, counts, 0, len(counts)), biases, strict=True)
    return [g.call(LINEAR, x, *piece, **attribute_values(linear)) for piece in pieces]


def _open_linear(product: Value) -> ir.Node | None:
    """The Linear that makes `product`, if it has no residual yet and one reader."""
    linear = made_by(product, LINEAR_OP)
    return linear if linear and is_private(product) and len(linear.inputs) < 4 else None

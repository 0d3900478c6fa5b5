"""A product with constant weights, and the additions and rearrangements that follow it, as Linear.

Once attention is fused, these are most of a transformer's time. The weights keep their bytes: a
Transpose puts them in panels, and onnxruntime folds that when it loads the model.
"""

import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import operands
from opwright.graph.patterns import (
    LAST_AXIS,
    Match,
    capture,
    constant,
    is_no_op,
    is_private,
    op,
    optional,
    steps_back,
    through,
)
from opwright.models import data_files, dtypes
from opwright.models.graphs import attribute_values, element_type
from opwright.ops.builtin.linear.definition import LINEAR, PANEL_WIDTH
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule

WITHOUT_RESIDUAL = op(LINEAR)(
    "x", "panels", optional("bias"), activation=capture("activation")
).named("product")
# Weights that are shared between layers may be transposed for one of them.
_WEIGHTS = through(constant("weights"), "Transpose")
# For weights with a shorter side, the runtime's own MatMul is as fast.
SMALLEST_SIDE = 256


@rule(Stage.FUSE_LATE, op("MatMul", "Gemm")("x", _WEIGHTS, optional("bias")))
def fuse_linear(g: Site, m: Match) -> Replacement:
    """Run a large float32 product with constant weights on the Linear kernel."""
    node, x, weights, bias = m.node(), m["x"], m["weights"], m["bias"]
    get, sizes = attribute_values(node).get, weights.const_value.shape.numpy()
    steps = steps_back(operands(node, 2)[1], "Transpose", is_no_op)
    is_transposed = (bool(get("transB")) + sum(_swaps_axes(step) for step, _ in steps)) % 2
    if element_type(weights) != dtypes.FLOAT32 or len(sizes) != 2 or min(sizes) < SMALLEST_SIDE:
        return None
    depth, columns = sizes[::-1] if is_transposed else sizes
    is_plain = not get("transA") and get("alpha", 1) == get("beta", 1) == 1
    if columns % PANEL_WIDTH or not is_plain or (bias and g.shape(bias) != (columns,)):
        return None
    if is_constant(x, g.facts) or not g.shape(x) or node.graph is not g.facts.model.graph:
        return None
    count = columns // PANEL_WIDTH
    if is_transposed:
        panels = g.Transpose(_viewed(g, node, weights, (count, PANEL_WIDTH, depth)), perm=[0, 2, 1])
    else:
        panels = g.Transpose(_viewed(g, node, weights, (depth, count, PANEL_WIDTH)), perm=[1, 0, 2])
    return [g.call(LINEAR, x, panels, bias)]


def _viewed(g: Site, reader: ir.Node, weights: Value, shape: tuple[int, ...]) -> Value:
    """The same bytes in another shape. A Reshape would cost onnxruntime a copy while it loads."""
    is_own = weights is reader.inputs[1] and is_private(weights) and weights.is_initializer()
    if not is_own or weights.const_value is None or weights.is_graph_input():
        return g.Reshape(weights, shape)
    name = g.facts.fresh_name(f"{weights.name}#by_panel")
    return g.initializer(data_files.reshaped(weights.const_value, shape, name))


def _swaps_axes(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]


def _is_residual(g: Builder, m: Match) -> bool:
    shape = g.shape(m["product"]) or (None,)
    return None not in shape and g.shape(m["addend"]) == shape and m["addend"] is not m["product"]


def _is_bias(g: Builder, m: Match) -> bool:
    columns = g.dim(m["product"], -1)
    is_plain = "bias" not in m and m["activation"] == "none"
    return is_plain and columns is not None and g.shape(m["addend"]) == (columns,)


_SUM = op.Add(WITHOUT_RESIDUAL, "addend")


@rule(Stage.FUSE_LATE, _SUM.where(_is_residual).named("residual") | _SUM.where(_is_bias))
def fuse_linear_addend(g: Site, m: Match) -> Replacement:
    """Let Linear add its bias or a residual as it writes its result."""
    addends = [m["bias"], m["addend"]] if "residual" in m else [m["addend"]]
    return [g.call(LINEAR, m["x"], m["panels"], *addends, activation=m["activation"])]


@rule(Stage.FUSE_LATE, op.Reshape(WITHOUT_RESIDUAL, ...))
def fuse_linear_reshapes(g: Site, m: Match) -> Replacement:
    """Drop the Reshapes that flatten a batch for Gemm, which Linear does not need."""
    shape = g.shape(m.value) or (None,)
    if None in shape or shape[-1] != g.dim(m["product"], -1):
        return None
    for x in (m["x"], *(source for _, source in steps_back(m["x"], "Reshape"))):
        if g.shape(x) == (*shape[:-1], g.dim(m["panels"], 1)):
            return [g.call(LINEAR, x, m["panels"], m["bias"], activation=m["activation"])]
    return None


@rule(Stage.FUSE_LATE, op("Split", TENSOR_SPLIT)(WITHOUT_RESIDUAL, ..., axis=LAST_AXIS))
def fuse_linear_split(g: Site, m: Match) -> Replacement:
    """Split Linear's weights, once, instead of its result on every run."""
    widths = [g.dim(piece, -1) for piece in m.node().outputs]
    counts = [width // PANEL_WIDTH for width in widths if isinstance(width, int) and width]
    is_in_panels = [count * PANEL_WIDTH for count in counts] == widths
    # The pieces of a TensorSplit may overlap, and then they add up to more than the whole.
    if not is_in_panels or sum(counts) * PANEL_WIDTH != g.dim(m["product"], -1):
        return None
    biases = g.split(m["bias"], widths, 0, len(widths)) if "bias" in m else [None] * len(widths)
    pieces = zip(g.split(m["panels"], counts, 0, len(counts)), biases, strict=True)
    return [g.call(LINEAR, m["x"], *piece, activation=m["activation"]) for piece in pieces]

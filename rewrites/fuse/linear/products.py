"""A product with constant weights, and the additions and rearrangements around it, as LinearLayer.

Once attention is fused, these are most of a transformer's time. The op computes in float32, so in
a float16 model it stands between Casts, which fall away as its neighbours fuse.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import operands
from opwright.graph.patterns import (
    LAST_AXIS,
    Match,
    Pattern,
    capture,
    constant,
    is_no_op,
    is_private,
    is_widening,
    op,
    optional,
    steps_back,
    through,
)
from opwright.models import dtypes
from opwright.models.graphs import attribute_values, op_name
from opwright.ops.builtin.integer_linear.definition import INTEGER_LINEAR, PANEL_WIDTH
from opwright.ops.builtin.linear.definition import LINEAR, from_panels
from opwright.ops.builtin.linear_layer.definition import LINEAR_LAYER
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.epilogues import is_residual
from opwright.rewrites.fuse.float16 import as_float32, is_narrowing, narrowed, undoes_narrowing
from opwright.rewrites.fuse.linear.weights import contents, is_replaceable, stored

# With fewer weights than this squared, a call of the kernel costs more than it saves.
SMALLEST_SIDE = 128
# With fewer columns most of a tile is idle, and with less depth the results take all the time.
SHORTEST_SIDE = 32
# Weights that are shared between layers may be transposed for one of them.
_BEFORE_A_PRODUCT = ("Transpose", is_widening)
_WEIGHTS = through(constant("weights", SMALLEST_SIDE**2), *_BEFORE_A_PRODUCT)


def _is_in_the_same_graph(g: Builder, m: Match) -> bool:
    """Otherwise, joining it to its reader could move it into a loop."""
    graph = m.node().graph
    return all(use.node.graph in (graph, None) for use in m.value.uses())


def layer(weights: str, bias: str, activation: Any, name: str) -> Pattern:
    """A LinearLayer of "x" that has no residual and no gate."""
    found = op(LINEAR_LAYER)("x", weights, optional(bias), activation=activation).named(name)
    return through(found, is_narrowing, undoes_narrowing).where(_is_in_the_same_graph)


def _has_room_for_a_residual(g: Builder, m: Match) -> bool:
    node = m.node()
    return len(node.outputs) == 1 and "widths" not in node.attributes and "residual given" not in m


FLOAT_LAYER = layer("weights", "bias", capture("activation"), "product")
INTEGER_LAYER = (
    op(INTEGER_LINEAR)(
        *("x", "panels", "scales", "sums", optional("zero points"), optional("bias")),
        *map(optional, ("residual given", "grid", "x_scale", "x_zero", "y_scale", "y_zero")),
        activation=capture("activation"),
    )
    .named("product")
    .where(_has_room_for_a_residual)
    .where(_is_in_the_same_graph)
)
WITHOUT_RESIDUAL = FLOAT_LAYER | INTEGER_LAYER


def call_layer(g: Site, m: Match, *inputs: Value | None, activation: str = "none") -> Value:
    """A LinearLayer that replaces the match. The inputs begin with x and the weights."""
    x, weights, bias, residual, up, up_bias = LINEAR_LAYER.padded(inputs)
    x, bias, residual, up_bias = (
        each and as_float32(g, each) for each in (x, bias, residual, up_bias)
    )
    result = g.call(LINEAR_LAYER, x, weights, bias, residual, up, up_bias, activation=activation)
    return narrowed(g, result, g.dtype(m.value))


def inputs_by_name(node: ir.Node) -> dict[str, Value]:
    """Those that an IntegerLinear has."""
    pairs = zip(INTEGER_LINEAR.inputs, node.inputs, strict=False)
    return {operand.name: value for operand, value in pairs if value is not None}


def call_integer_layer(
    g: Site, inputs: Mapping[str, Value | None], outputs: int = 1, **attributes: Any
) -> list[Value]:
    ordered = (inputs.get(operand.name) for operand in INTEGER_LINEAR.inputs)
    return list(g.call(INTEGER_LINEAR, *ordered, num_outputs=outputs, **attributes))


def amended(g: Site, m: Match, activation: str | None = None, **changes: Value) -> Value:
    """The layer that WITHOUT_RESIDUAL matched, with other inputs or another activation."""
    activation, node = activation or m["activation"], m.node("product")
    if op_name(node) == INTEGER_LINEAR.qualified_name:
        return call_integer_layer(g, inputs_by_name(node) | changes, activation=activation)[0]
    inputs = (changes.get(name, m.get(name)) for name in ("x", "weights", "bias"))
    return call_layer(g, m, *inputs, changes.get("residual"), activation=activation)


@rule(Stage.FUSE_LATE, op("MatMul", "Gemm")("x", _WEIGHTS, optional("bias")))
def fuse_linear(g: Site, m: Match) -> Replacement:
    """Run a product with large constant weights on the LinearLayer kernel."""
    node, x, weights, bias = m.node(), m["x"], m["weights"], m["bias"]
    get, sizes = attribute_values(node).get, weights.const_value.shape.numpy()
    if len(sizes) != 2 or min(sizes) < SHORTEST_SIDE or is_constant(x, g.facts):
        return None
    if g.dtype(x) not in (dtypes.FLOAT32, dtypes.FLOAT16):
        raise Decline(f"there is no kernel for {g.dtype(x)}")
    if get("transA") or get("alpha", 1) != 1 or (bias and get("beta", 1) != 1):
        raise Decline("it transposes its input, or has an alpha or a beta")
    right = operands(node, 2)[1]
    steps = list(steps_back(right, *_BEFORE_A_PRODUCT, is_no_op))
    is_transposed = (bool(get("transB")) + sum(swaps_axes(step) for step, _ in steps)) % 2
    if bias and g.shape(bias) != (sizes[0 if is_transposed else 1],):
        raise Decline("its bias is not a vector with one value for each column")
    is_own = is_replaceable(weights) and all(is_private(step.outputs[0]) for step, _ in steps)
    if is_transposed and is_own:
        weights = stored(g, contents(g, weights).T, weights, "transposed")
    elif is_transposed:
        is_ready = not get("transB") and g.dtype(right) == g.dtype(weights)
        weights = right if is_ready else g.Transpose(weights, perm=[1, 0])
    return [call_layer(g, m, x, weights, bias)]


def swaps_axes(node: ir.Node) -> bool:
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]


@rule(Stage.FUSE_LATE, LINEAR)
def fuse_linear_of_panels(g: Site, node: ir.Node) -> Replacement:
    """Give a stored Linear plain weights, which take less memory in a session."""
    x, panels, *addends = LINEAR.padded(node.inputs)
    if not is_constant(panels, g.facts) or len(g.shape(panels) or ()) != 3:
        return None
    weights = stored(g, from_panels(contents(g, panels)), node.outputs[0], "weights")
    return [g.call(LINEAR_LAYER, x, weights, *addends, **attribute_values(node))]


def _is_bias(g: Builder, m: Match) -> bool:
    columns = g.dim(m["product"], -1) if "panels" in m else g.dim(m["weights"], 1)
    is_plain = (
        "bias" not in m and m["activation"] == "none" and len(set(operands(m.node(), 2))) == 2
    )
    return is_plain and columns is not None and g.shape(m["addend"]) == (columns,)


_SUM = op.Add(WITHOUT_RESIDUAL, "addend")


@rule(Stage.FUSE_LATE, _SUM.where(_is_bias) | _SUM.where(is_residual).named("residual"))
def fuse_linear_addend(g: Site, m: Match) -> Replacement:
    """Let a linear layer add its bias or a residual as it writes its result."""
    return [amended(g, m, **{"residual" if "residual" in m else "bias": m["addend"]})]


@rule(Stage.FUSE_LATE, op.Reshape(WITHOUT_RESIDUAL, ...))
def fuse_linear_reshapes(g: Site, m: Match) -> Replacement:
    """Drop the Reshapes that flatten a batch for Gemm, which a linear layer does not need."""
    shape = g.shape(m.value) or (None,)
    if None in shape or shape[-1] != g.dim(m["product"], -1):
        return None
    depth = g.dim(m["x"], -1) if "panels" in m else g.dim(m["weights"], 0)
    for x in (m["x"], *(source for _, source in steps_back(m["x"], "Reshape", is_widening))):
        if depth is not None and g.shape(x) == (*shape[:-1], depth):
            return [amended(g, m, x=x)]
    return None


@rule(Stage.FUSE_LATE, op("Split", TENSOR_SPLIT)(FLOAT_LAYER, ..., axis=LAST_AXIS))
def fuse_linear_split(g: Site, m: Match) -> Replacement:
    """Split LinearLayer's weights, once, instead of its result on every run."""
    sizes, weights = [g.dim(piece, -1) for piece in m.node().outputs], m["weights"]
    widths = [size for size in sizes if isinstance(size, int) and size >= SHORTEST_SIDE]
    # The pieces of a TensorSplit may overlap, and then they add up to more than the whole.
    if widths != sizes or sum(widths) != g.dim(weights, 1) or not is_replaceable(weights):
        return None
    biases = g.split(m["bias"], widths, 0, len(widths)) if "bias" in m else [None] * len(widths)
    pieces = np.split(contents(g, weights), np.cumsum(widths)[:-1], axis=1)
    return [
        call_layer(
            g, m, m["x"], stored(g, piece, weights, "piece"), bias, activation=m["activation"]
        )
        for piece, bias in zip(pieces, biases, strict=True)
    ]


@rule(Stage.FUSE_LATE, op("Split", TENSOR_SPLIT)(INTEGER_LAYER, ..., axis=LAST_AXIS))
def fuse_integer_linear_split(g: Site, m: Match) -> Replacement:
    """Let IntegerLinear write each piece of its result to an output of its own."""
    sizes = [g.dim(piece, -1) for piece in m.node().outputs]
    widths = [size for size in sizes if isinstance(size, int) and size and size % PANEL_WIDTH == 0]
    if widths != sizes or sum(widths) != g.dim(m["product"], -1):
        return None
    inputs = inputs_by_name(m.node("product"))
    return call_integer_layer(g, inputs, len(widths), activation=m["activation"], widths=widths)

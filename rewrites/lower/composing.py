"""Ops of several nodes, for a target that cannot take their steps one by one."""

from collections.abc import Callable

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import Match, capture, gelu, layer_norm, optional, rms_norm
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.quantization import is_single
from opwright.rewrites.lower.standard.integer_products import centred
from opwright.rewrites.opsets import runs_at_opset

_EPSILON = capture("epsilon")


def _if_it_runs(g: Site, since: int, write: Callable[[Builder], Value]) -> Value | None:
    if not runs_at_opset(write, since, g):
        return None
    g.require_opset(since)
    return write(g)


@rule(Stage.COMPOSE, gelu("x", approximate="none"))
def compose_gelu(g: Site, m: Match) -> Replacement:
    """Write a spelled-out Gelu as one node, where the target has that and lacks Erf."""
    x = m["x"]
    if m.node().op_type not in ("Mul", "Div") or runs_at_opset(lambda aside: aside.Erf(x), 9, g):
        return None
    return _if_it_runs(g, 20, lambda aside: aside.Gelu(x))


@rule(
    Stage.COMPOSE,
    layer_norm("x", "scale", optional("bias"), epsilon=_EPSILON).named("centred")
    | rms_norm("x", "scale", epsilon=_EPSILON),
)
def compose_norm(g: Site, m: Match) -> Replacement:
    """Write a spelled-out norm as one node, since its squares would overflow in float16."""
    x, scale, epsilon = m["x"], m["scale"], float(m["epsilon"])
    is_one_node = m.node().op_type.endswith("Normalization")
    if is_one_node or not g.target.computes_in_float16 or g.dtype(x) != g.dtype(scale):
        return None
    if "centred" not in m:
        return _if_it_runs(g, 23, lambda aside: aside.RMSNormalization(x, scale, epsilon=epsilon))
    return _if_it_runs(
        g, 17, lambda aside: aside.LayerNormalization(x, scale, m.get("bias"), epsilon=epsilon)
    )


@rule(Stage.COMPOSE, "Mul")
def scale_before_multiplying(g: Site, node: ir.Node) -> Replacement:
    """Scale the operands of an integer product, whose own sums would overflow in float16."""
    sums, scales = operands(node, 2)
    cast, both = made_by(sums, "Cast"), made_by(scales, "Mul")
    product = cast and made_by(cast.inputs[0], "ConvInteger", "MatMulInteger")
    if not g.target.computes_in_float16 or product is None or both is None:
        return None
    x_scale, scale = sorted(operands(both, 2), key=lambda each: each.const_value is not None)
    x, weights, x_zero, zero = (*product.inputs, None, None)[:4]
    if x is None or weights is None or g.dtype(sums) != dtypes.FLOAT32:
        return None
    is_matrix = product.op_type == "MatMulInteger"
    by_column = is_matrix and g.rank(scale) == 1 and g.rank(weights) > 1
    singles = (x_scale, x_zero, *(() if by_column else (scale, zero)))
    if not all(each is None or is_single(g, each) for each in singles):
        raise Decline("it has more than one scale, and not one for each column")
    floats = g.Mul(centred(g, x, x_zero), x_scale), g.Mul(centred(g, weights, zero), scale)
    return g.MatMul(*floats) if is_matrix else g.Conv(*floats, **attribute_values(product))

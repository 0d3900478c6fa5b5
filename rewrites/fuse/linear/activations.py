"""An activation after a linear layer, and the gate of a gated MLP."""

from opwright.graph.patterns import Match, capture, op
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.epilogues import activated, activation_name
from opwright.rewrites.fuse.linear.products import (
    FLOAT_LAYER,
    WITHOUT_RESIDUAL,
    amended,
    call_layer,
    layer,
)

_PLAIN = WITHOUT_RESIDUAL.where(lambda g, m: m["activation"] == "none")
_GATED = op.Mul(FLOAT_LAYER, layer("up", "up_bias", capture("second"), "up product")).where(
    lambda g, m: m["second"] == "none" and m["product"] is not m["up product"]
)


@rule(Stage.FUSE_LATE, activated(_PLAIN))
def fuse_linear_activation(g: Site, m: Match) -> Replacement:
    """Let a linear layer apply Relu, Gelu or SiLU as it writes its result."""
    name = activation_name(m)
    return [amended(g, m, name)] if name else None


@rule(Stage.FUSE_LATE, _GATED)
def fuse_linear_gate(g: Site, m: Match) -> Replacement:
    """Compute the two products of a gated MLP, and their product, in one LinearLayer."""
    weights, up = m["weights"], m["up"]
    if (g.dtype(weights), g.shape(weights)) != (g.dtype(up), g.shape(up)):
        return None
    inputs = m["x"], weights, m["bias"], None, up, m["up_bias"]
    return [call_layer(g, m, *inputs, activation=m["activation"])]

"""An activation after a linear layer, and the gate of a gated MLP."""

from opwright.graph.patterns import Match, capture, gelu, op, silu
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.linear.products import (
    FLOAT_LAYER,
    WITHOUT_RESIDUAL,
    amended,
    call_layer,
    layer,
)

_PLAIN = WITHOUT_RESIDUAL.where(lambda g, m: m["activation"] == "none")
_ACTIVATED = (
    op.Relu(_PLAIN).named("relu") | gelu(_PLAIN, approximate=capture("form")) | silu(_PLAIN)
)
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_GATED = op.Mul(FLOAT_LAYER, layer("up", "up_bias", capture("second"), "up product")).where(
    lambda g, m: m["second"] == "none" and m["product"] is not m["up product"]
)


@rule(Stage.FUSE_LATE, _ACTIVATED)
def fuse_linear_activation(g: Site, m: Match) -> Replacement:
    """Let a linear layer apply Relu, Gelu or SiLU as it writes its result."""
    name = _GELUS.get(m["form"]) if "form" in m else "relu" if "relu" in m else "silu"
    return [amended(g, m, name)] if name else None


@rule(Stage.FUSE_LATE, _GATED)
def fuse_linear_gate(g: Site, m: Match) -> Replacement:
    """Compute the two products of a gated MLP, and their product, in one LinearLayer."""
    weights, up = m["weights"], m["up"]
    if (g.dtype(weights), g.shape(weights)) != (g.dtype(up), g.shape(up)):
        return None
    inputs = m["x"], weights, m["bias"], None, up, m["up_bias"]
    return [call_layer(g, m, *inputs, activation=m["activation"])]

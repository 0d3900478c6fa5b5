"""An activation after Linear."""

from opwright.graph.patterns import Match, capture, gelu, op, silu
from opwright.ops.builtin.linear.definition import LINEAR
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.linear.products import WITHOUT_RESIDUAL

_PLAIN = WITHOUT_RESIDUAL.where(lambda g, m: m["activation"] == "none")
_ACTIVATED = (
    op.Relu(_PLAIN).named("relu") | gelu(_PLAIN, approximate=capture("form")) | silu(_PLAIN)
)
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


@rule(Stage.FUSE_LATE, _ACTIVATED)
def fuse_linear_activation(g: Site, m: Match) -> Replacement:
    """Let Linear apply Relu, Gelu or SiLU as it writes its result."""
    name = _GELUS.get(m["form"]) if "form" in m else "relu" if "relu" in m else "silu"
    return [g.call(LINEAR, m["x"], m["panels"], m["bias"], activation=name)] if name else None

"""A float32 layer norm or RMS norm, with the sum that it normalises, as Norm."""

from opwright.graph.constants import is_constant
from opwright.graph.patterns.canonical.norms import layer_norm, rms_norm
from opwright.graph.patterns.leaves import capture, optional
from opwright.graph.patterns.nodes import op
from opwright.graph.patterns.pattern import Match
from opwright.models import dtypes
from opwright.ops.builtin.norm.definition import NORM
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule

_EPSILON = capture("epsilon")
_LAYER_NORM = layer_norm("x", "scale", optional("bias"), epsilon=_EPSILON).named("centred")
_NORM_OF_A_SUM = op(NORM)(
    op.Add("x", "residual"), "scale", optional("bias"), epsilon=_EPSILON, centre=capture("centre")
).where(
    lambda g, m: (
        None not in (shape := g.shape(m["x"]) or [None]) and shape == g.shape(m["residual"])
    )
)


@rule(Stage.FUSE_LATE, _LAYER_NORM | rms_norm("x", "scale", epsilon=_EPSILON))
def fuse_norm(g: Site, m: Match) -> Replacement:
    """Run a float32 layer norm or RMS norm on the Norm kernel."""
    # onnxruntime's own fused norms also give their sum, which would cost us a second node.
    if m.node().domain or g.dtype(m["x"]) != dtypes.FLOAT32 or is_constant(m["x"], g.facts):
        return None
    centre = int("centred" in m)
    return [g.call(NORM, m["x"], m["scale"], m.get("bias"), epsilon=m["epsilon"], centre=centre)]


@rule(Stage.FUSE_LATE, _NORM_OF_A_SUM)
def fuse_norm_residual(g: Site, m: Match) -> Replacement:
    """Let Norm add a residual as it reads its input."""
    inputs = m["x"], m["scale"], m["bias"], m["residual"]
    return [g.call(NORM, *inputs, epsilon=m["epsilon"], centre=m["centre"])]

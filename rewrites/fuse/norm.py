"""A layer norm or RMS norm, with the sum that it normalises, as Norm."""

import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.graph.constants import is_constant
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns.canonical.norms import layer_norm, rms_norm
from opwright.graph.patterns.leaves import capture, optional
from opwright.graph.patterns.nodes import op
from opwright.graph.patterns.pattern import Match
from opwright.graph.patterns.privacy import is_private
from opwright.models import dtypes
from opwright.ops.builtin.norm.definition import NORM
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.float16 import as_float32, is_unrounded, narrowed
from opwright.rewrites.fuse.optimised import linear_can_add
from opwright.rewrites.lower.reading import is_wanted

_EPSILON = capture("epsilon")
_LAYER_NORM = layer_norm("x", "scale", optional("bias"), epsilon=_EPSILON).named("centred")
# A sum that others read too has to be stored anyway, so that is no near miss.
_SUM = op.Add("x", "residual").where(lambda g, m: is_private(m.value))
_NORM_OF_A_SUM = op(NORM)(
    _SUM, "scale", optional("bias"), epsilon=_EPSILON, centre=capture("centre")
).where(
    lambda g, m: (
        None not in (shape := g.shape(m["x"]) or [None]) and shape == g.shape(m["residual"])
    )
)


@rule(Stage.FUSE_LATE, _LAYER_NORM | rms_norm("x", "scale", epsilon=_EPSILON))
def fuse_norm(g: Site, m: Match) -> Replacement:
    """Run a layer norm or RMS norm on the Norm kernel, which computes in float32."""
    if is_constant(m["x"], g.facts):
        return None
    # Beside float16 kernels, the Casts would cost more than Norm saves.
    is_widened = any(each and is_unrounded(g, each) for each in m.node().inputs[:2])
    if g.dtype(m["x"]) != dtypes.FLOAT32 and not is_widened:
        raise Decline(f"there is no kernel for {g.dtype(m['x'])}")
    if m.node().domain:
        _require_no_node_for_the_sum(g, m.node())
    centre = int("centred" in m)
    x, scale, bias = (each and as_float32(g, each) for each in map(m.get, ("x", "scale", "bias")))
    if centre and g.opset < 17 and x is not m["x"] and made_by(x, "Cast"):
        # A copy. onnxruntime 1.17 would fuse the Cast into the stored body, and then lack a kernel.
        x = g.Max(x)
    result = g.call(NORM, x, scale, bias, epsilon=m["epsilon"], centre=centre)
    return narrowed(g, result, g.dtype(m.value))


def _require_no_node_for_the_sum(g: Site, node: ir.Node) -> None:
    """onnxruntime's norm of a sum is one kernel, so its additions must go into Linear or Norm."""
    x, skip = operands(node, 2)
    has_bias = any(node.inputs[4 if node.op_type == "SkipLayerNormalization" else 3 :])
    shape = g.shape(x) or (None,)
    if None in shape or shape != g.shape(skip):
        raise Decline("its residual is not known to have the shape of its input")
    is_taken = linear_can_add(g, x, has_bias) or (not has_bias and linear_can_add(g, skip, False))
    if not is_taken and (has_bias or is_wanted(node, 3)):
        raise Decline("no Linear before it can add its bias or give its sum")


@rule(Stage.FUSE_LATE, _NORM_OF_A_SUM)
def fuse_norm_residual(g: Site, m: Match) -> Replacement:
    """Let Norm add a residual as it reads its input."""
    inputs = m["x"], m["scale"], m["bias"], m["residual"]
    return [g.call(NORM, *inputs, epsilon=m["epsilon"], centre=m["centre"])]

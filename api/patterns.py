"""What rules are written with. docs/writing-a-rule.md describes each name."""

from opwright.graph.patterns.canonical.activations import gelu, silu
from opwright.graph.patterns.canonical.norms import layer_norm, rms_norm
from opwright.graph.patterns.canonical.rotary import rotary
from opwright.graph.patterns.leaves import capture, constant, optional, scalar, through
from opwright.graph.patterns.looking import is_float_cast, is_widening
from opwright.graph.patterns.nodes import LAST_AXIS, op
from opwright.graph.patterns.pattern import Match, Pattern

__all__ = [
    "LAST_AXIS",
    "Match",
    "Pattern",
    "capture",
    "constant",
    "gelu",
    "is_float_cast",
    "is_widening",
    "layer_norm",
    "op",
    "optional",
    "rms_norm",
    "rotary",
    "scalar",
    "silu",
    "through",
]

"""Patterns: descriptions of a few nodes, matched backwards from the last one.

Rules import from here. docs/writing-a-rule.md describes the names that are public.
"""

from opwright.graph.patterns.canonical.activations import gelu, silu
from opwright.graph.patterns.canonical.norms import layer_norm, rms_norm
from opwright.graph.patterns.canonical.rotary import rotary
from opwright.graph.patterns.leaves import capture, constant, optional, scalar, through
from opwright.graph.patterns.looking import (
    CASTS,
    is_copy,
    is_float_cast,
    is_no_op,
    is_widening,
    look_through,
    steps_back,
)
from opwright.graph.patterns.nodes import LAST_AXIS, op
from opwright.graph.patterns.pattern import Match, Pattern
from opwright.graph.patterns.privacy import is_private, require_private

__all__ = [
    "CASTS",
    "LAST_AXIS",
    "Match",
    "Pattern",
    "capture",
    "constant",
    "gelu",
    "is_copy",
    "is_float_cast",
    "is_no_op",
    "is_private",
    "is_widening",
    "layer_norm",
    "look_through",
    "op",
    "optional",
    "require_private",
    "rms_norm",
    "rotary",
    "scalar",
    "silu",
    "steps_back",
    "through",
]

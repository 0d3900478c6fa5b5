"""What rules are written with. docs/writing-a-rule.md describes each name."""

from opwright.graph.patterns import (
    LAST_AXIS,
    Match,
    Pattern,
    capture,
    constant,
    gelu,
    is_float_cast,
    is_widening,
    layer_norm,
    op,
    optional,
    rms_norm,
    rotary,
    scalar,
    silu,
    through,
)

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

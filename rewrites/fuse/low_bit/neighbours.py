"""What LowBitLinear takes in: a norm before it; a bias, activation, gate or residual after it."""

from typing import Any

import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.constants import is_constant
from opwright.graph.patterns import (
    Match,
    Pattern,
    capture,
    is_private,
    is_widening,
    look_through,
    op,
    steps_back,
    through,
)
from opwright.models.graphs import attribute_values
from opwright.ops.builtin.low_bit_linear.definition import LOW_BIT_LINEAR
from opwright.ops.builtin.norm.definition import NORM
from opwright.rewrites.engine.rule import Order, Replacement, Site, Stage, rule
from opwright.rewrites.fuse.epilogues import activated, activation_name, is_residual
from opwright.rewrites.fuse.float16 import is_narrowing, undoes_narrowing
from opwright.rewrites.fuse.low_bit.products import INPUTS, call_low_bit

FORMAT = ("depth", "columns", "block_size", "bits", "accuracy_level")
MATRIX = ("weights", "scales", "zero_points", "bias")
AFTER_THE_BIAS = ("activation", "up", "residual")


def parts_of(node: ir.Node) -> dict[str, Any]:
    """The inputs that a LowBitLinear has, and the attributes that are not at their defaults."""
    inputs = {name: each for name, each in zip(INPUTS, node.inputs, strict=False) if each}
    defaults = {each.name: each.default for each in LOW_BIT_LINEAR.attributes}
    given = attribute_values(node)
    return inputs | {name: value for name, value in given.items() if value != defaults.get(name)}


def source_of(parts: dict[str, Any]) -> tuple[Any, ...]:
    """Equal for nodes that multiply the same rows. Each has its own Cast of a float16 input."""
    x = look_through(parts["x"], is_widening)
    return x, parts.get("norm_scale"), parts.get("epsilon")


def _without(*absent: str, name: str = "product") -> Pattern:
    def has_room(g: Builder, m: Match) -> bool:
        node = m.node(name)
        # From another graph, joining it to its reader could move it into a loop.
        is_near = all(use.node.graph in (node.graph, None) for use in m.value.uses())
        return is_near and parts_of(node).keys().isdisjoint(absent)

    found = op(LOW_BIT_LINEAR)(...).named(name)
    return through(found, is_narrowing, undoes_narrowing).where(has_room)


def _amended(g: Site, m: Match, **changes: Any) -> Replacement:
    return [call_low_bit(g, m.value, parts_of(m.node("product")) | changes)]


def low_bit_can_add(g: Builder, value: Value, has_bias: bool) -> bool:
    """Whether the LowBitLinear that makes `value` has room for a residual, and for this bias."""
    pattern = _BEFORE_A_BIAS if has_bias else _BEFORE_A_RESIDUAL
    return pattern.match(g, value) is not None and is_private(value)


_BEFORE_A_BIAS, _BEFORE_A_RESIDUAL = _without("bias", *AFTER_THE_BIAS), _without("residual")


def _is_bias(g: Builder, m: Match) -> bool:
    return g.shape(m["bias"]) == (g.dim(m["product"], -1),) and is_constant(m["bias"], g.facts)


@rule(Stage.FUSE_LATE, op.Add(_BEFORE_A_BIAS, "bias").where(_is_bias))
def fuse_low_bit_bias(g: Site, m: Match) -> Replacement:
    """Let LowBitLinear add its bias."""
    return _amended(g, m, bias=m["bias"])


@rule(Stage.FUSE_LATE, op.Add(_BEFORE_A_RESIDUAL, "addend").where(is_residual), order=Order.LATE)
def fuse_low_bit_residual(g: Site, m: Match) -> Replacement:
    """Let LowBitLinear add a residual as it writes its result."""
    return _amended(g, m, residual=m["addend"])


@rule(Stage.FUSE_LATE, activated(_without(*AFTER_THE_BIAS)))
def fuse_low_bit_activation(g: Site, m: Match) -> Replacement:
    """Let LowBitLinear apply Relu, Gelu or SiLU as it writes its result."""
    name = activation_name(m)
    return _amended(g, m, activation=name) if name else None


def _is_gate(g: Builder, m: Match) -> bool:
    gate, up = parts_of(m.node("product")), parts_of(m.node("up"))
    is_alike = all(gate.get(name) == up.get(name) for name in FORMAT)
    return is_alike and source_of(gate) == source_of(up) and m["product"] is not m["up"]


_GATE = _without("up", "residual", "float_zero_points")
_UP = _without(*AFTER_THE_BIAS, "float_zero_points", name="up")


@rule(Stage.FUSE_LATE, op.Mul(_GATE, _UP).where(_is_gate))
def fuse_low_bit_gate(g: Site, m: Match) -> Replacement:
    """Compute the two products of a gated MLP, and their product, in one LowBitLinear."""
    up = parts_of(m.node("up"))
    return _amended(g, m, up=up["weights"], **{f"up_{name}": up.get(name) for name in MATRIX[1:]})


_RMS_NORM = op(NORM)("x", "scale", centre=0, epsilon=capture("epsilon")).named("norm")
_NORMALIZED = op(LOW_BIT_LINEAR)(through(_RMS_NORM, is_narrowing, undoes_narrowing), ...)


@rule(Stage.FUSE_LATE, _NORMALIZED.named("product").shared())
def fuse_low_bit_norm(g: Site, m: Match) -> Replacement:
    """Let LowBitLinear apply the RMS norm that only it reads."""
    node, parts = m.node(), parts_of(m.node())
    chain = [
        parts["x"],
        *(each for _, each in steps_back(parts["x"], is_narrowing, undoes_narrowing)),
    ]
    # Readers that have yet to be joined, such as a gate and its up, are no near miss.
    if (
        "norm_scale" in parts
        or m.node("norm").graph is not node.graph
        or not all(map(is_private, chain))
    ):
        return None
    return _amended(g, m, x=m["x"], norm_scale=m["scale"], epsilon=m["epsilon"])

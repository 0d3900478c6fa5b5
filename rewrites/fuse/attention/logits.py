"""Reading backwards from a softmax: the scale, the mask and the bias that were applied to it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import (
    CASTS,
    Match,
    is_no_op,
    is_private,
    op,
    scalar,
    steps_back,
)
from opwright.models import dtypes
from opwright.models.graphs import attribute_values, element_type
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.rewrites.fuse.attention.bias_range import may_cancel
from opwright.rewrites.fuse.float16 import as_float32
from opwright.rewrites.fuse.masked_fill import FILL, FILL_OP, Fill, fill_of

SOFTMAX_OP = MASKED_SOFTMAX.qualified_name
PRODUCT_OPS = ("MatMul", "com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
SOFTMAX = op("Softmax", SOFTMAX_OP)(...).named("weights")
SCALED = op.Mul("x", scalar("factor")) | op.Div("x", scalar("divisor"))
_FROM_FLOAT16 = op(*CASTS)("x", ...).where(lambda g, m: element_type(m["x"]) == dtypes.FLOAT16)
_LONGEST_SEARCH = 8
Lift: TypeAlias = Callable[[Value], Value]


@dataclass(frozen=True)
class Logits:
    """The inputs and attributes of a MaskedSoftmax."""

    scores: Value
    scale: Value | None = None
    fill: Value | None = None
    mask: Value | None = None
    bias: Value | None = None
    invert: bool = False
    fills: str = "sum"
    zeroes: str = "nothing"

    def but(self, **changes: Any) -> "Logits":
        return dataclasses.replace(self, **changes)

    def inputs(self) -> list[Any]:
        """The op's inputs after the scores."""
        return [self.scale or 1.0, self.fill or 0.0, self.mask, self.bias]

    def attributes(self) -> dict[str, Any]:
        return {"invert": int(self.invert), "fills": self.fills, "zeroes": self.zeroes}


def as_float32_scalar(g: Builder, value: Value) -> Value:
    return g.scalar(as_float32(g, value))


def factor_of(g: Builder, scaled: Match) -> Value:
    """What a match of `SCALED` multiplies by."""
    if "factor" in scaled:
        return as_float32_scalar(g, scaled["factor"])
    return g.Div(1.0, as_float32_scalar(g, scaled["divisor"]))


def times(g: Builder, first: Value | None, second: Value | None) -> Value | None:
    return g.Mul(first, second) if first and second else first or second


def softmax_of(g: Builder, node: ir.Node) -> Logits:
    """Declines unless `node` is a softmax over the last axis that the kernel can run."""
    (x,) = operands(node, 1)
    if node.op_type == MASKED_SOFTMAX.name:
        _, scale, fill, mask, bias = MASKED_SOFTMAX.padded(node.inputs)
        modes = MASKED_SOFTMAX.keywords(attribute_values(node), 1)
        return Logits(x, None if g.constant(scale) == 1 else scale, fill, mask, bias, **modes)
    axis = node.attributes.get_int("axis", -1 if g.opset >= 13 else 1)
    if axis != -1 and axis != g.rank(x) - 1:
        raise Decline("the softmax is not over the last axis alone")
    if g.dtype(x) not in MASKED_SOFTMAX.types["T"]:
        raise Decline(f"there is no kernel for {g.dtype(x)}")
    return Logits(x)


def absorb(
    g: Builder, logits: Logits, through_casts: bool = False, lift: Lift = lambda operand: operand
) -> Logits:
    """Move the scales, fills and biases before the softmax into `logits`, while the op allows.

    `lift` turns each mask and bias that is found into the layout of those found earlier.
    """
    while is_private(logits.scores) and (earlier := _absorb_one(g, logits, through_casts, lift)):
        logits = earlier
    return logits


def _absorb_one(g: Builder, logits: Logits, through_casts: bool, lift: Lift) -> Logits | None:
    scores = logits.scores
    if step := next(steps_back(scores, is_no_op), None):
        return logits.but(scores=step[1])
    if through_casts and (cast := _FROM_FLOAT16.match(g, scores)):  # a cast down could overflow
        return logits.but(scores=cast["x"])
    if scaled := SCALED.match(g, scores):
        return logits.but(scores=scaled["x"], scale=times(g, logits.scale, factor_of(g, scaled)))
    if filled := FILL.match(g, scores):
        fill = fill_of(filled)
        return _absorb_fill(g, logits, fill._replace(mask=lift(fill.mask)))
    if (add := made_by(scores, "Add", "Sub")) and logits.scale is None:
        return _absorb_bias(g, logits, add, lift)
    return None


def _absorb_fill(g: Builder, logits: Logits, fill: Fill) -> Logits | None:
    value = times(g, as_float32_scalar(g, fill.value), logits.scale)
    if logits.mask is None:
        fills = "sum" if logits.bias is None else "scores"
        return logits.but(
            scores=fill.x, mask=fill.mask, invert=fill.invert, fill=value, fills=fills
        )
    # Two fills with one value are one fill, if no bias was added between them.
    is_adjacent = logits.fills == "scores" or (logits.fills == "sum" and logits.bias is None)
    if (
        is_adjacent
        and g.constant(value) is not None
        and g.constant(value) == g.constant(logits.fill)
    ):
        masks = ((logits.mask, logits.invert), (fill.mask, fill.invert))
        either = g.Or(*(g.Not(mask) if invert else mask for mask, invert in masks))
        return logits.but(scores=fill.x, mask=either, invert=False)
    return None


def _absorb_bias(g: Builder, logits: Logits, node: ir.Node, lift: Lift) -> Logits | None:
    scores, bias = operands(node, 2)
    if logits.mask is not None and logits.fills == "scores":
        return None
    if logits.mask is not None and logits.fills == "bias":  # turn it back into a bias, to add to
        kept = logits.bias or g.const(0.0)
        branches = (kept, logits.fill) if logits.invert else (logits.fill, kept)
        additive = g.Where(logits.mask, *branches)
        logits = logits.but(mask=None, invert=False, fills="sum", bias=additive)
    if node.op_type == "Add" and _likeness(g, bias) > _likeness(g, scores):
        scores, bias = bias, scores
    bias = lift(as_float32(g, bias))
    bias = g.Neg(bias) if node.op_type == "Sub" else bias
    if logits.bias and may_cancel(logits.bias, bias):
        return None
    return logits.but(scores=scores, bias=g.Add(logits.bias, bias) if logits.bias else bias)


def _likeness(g: Builder, value: Value) -> tuple[bool, int]:
    """How much an operand of Add looks like the scores. Either choice gives the same result."""
    return leads_to_product(value), sum(dim != 1 for dim in g.shape(value) or ())


def leads_to_product(value: Value | None, depth: int = _LONGEST_SEARCH) -> bool:
    if made_by(value, *PRODUCT_OPS):
        return True
    node = made_by(value, "Add", "Sub", "Mul", "Div", "Cast", "Reshape", "Where", FILL_OP)
    return bool(node and depth and any(leads_to_product(each, depth - 1) for each in node.inputs))


def with_boolean_bias(g: Builder, logits: Logits) -> Logits:
    """Replace an additive mask with the boolean mask that it was made from, which is smaller."""
    bias = cast["x"] if (cast := _FROM_FLOAT16.match(g, logits.bias)) else logits.bias
    if logits.mask is not None or not (filled := FILL.match(g, bias)):
        return logits
    x, mask, invert, value = fill_of(filled)
    shape = g.shape(x)
    is_scalar = shape is not None and set(shape) <= {1} and len(shape) <= len(g.shape(mask) or ())
    if is_scalar and g.constant(value) == 0:
        x, invert, value = value, not invert, x
    is_zero = is_scalar and g.constant(x) == 0
    return logits.but(
        mask=mask,
        invert=invert,
        fill=as_float32_scalar(g, value),
        bias=None if is_zero else as_float32(g, x),
        fills="bias",
    )

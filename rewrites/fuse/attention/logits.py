"""Reading backwards from a softmax: the scale, the mask and the bias that were applied to it."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import bare_mask, made_by, operands
from opwright.models import dtypes
from opwright.models.graphs import attribute_values, describe, element_type
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.masked_softmax.definition import MASKED_SOFTMAX
from opwright.rewrites.fuse.attention.bias_range import may_cancel
from opwright.rewrites.fuse.float16 import as_float32

FILL_OP = MASKED_FILL.qualified_name
SOFTMAX_OP = MASKED_SOFTMAX.qualified_name
_LONGEST_SEARCH = 8
Lift: TypeAlias = Callable[[Value], Value]


class Fill(NamedTuple):
    x: Value
    mask: Value
    invert: bool
    value: Value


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
        """Those that follow the scores."""
        return [self.scale or 1.0, self.fill or 0.0, self.mask, self.bias]

    def attributes(self) -> dict[str, Any]:
        return {"invert": int(self.invert), "fills": self.fills, "zeroes": self.zeroes}


def is_private(value: Value, readers: int = 1) -> bool:
    """Whether the pattern alone reads the value, so that fusing makes it unnecessary."""
    return len(value.uses()) == readers and not value.is_graph_output()


def require_private(value: Value, what: str) -> None:
    if value.is_graph_output():
        raise Decline(f"{what} are an output of the graph")
    if len(value.uses()) > 1:
        readers = " and ".join(describe(use.node) for use in value.uses())
        raise Decline(f"{what} are read by {readers}")


def as_float32_scalar(g: Builder, value: Value) -> Value:
    return g.scalar(as_float32(g, value))


def is_one_element(g: Builder, value: Value, beside: Value) -> bool:
    """Whether `value` is a single number that leaves the rank of `beside` as it is."""
    shape = g.shape(value)
    return shape is not None and set(shape) <= {1} and len(shape) <= len(g.shape(beside) or ())


def unchanged_source(g: Builder, value: Value) -> Value | None:
    """The input of the node that makes `value`, if that node does nothing."""
    node = made_by(value, "Identity", "Cast", "CastLike", "Dropout", "Reshape", "Expand")
    if node is None or value is not node.outputs[0]:
        return None
    (source,) = operands(node, 1)
    if node.op_type == "Dropout":
        training = node.inputs[2] if len(node.inputs) > 2 else None
        is_idle = training is None or g.constant(training) == 0
    elif node.op_type in ("Reshape", "Expand"):
        is_idle = None not in (g.shape(value) or (None,)) and g.shape(value) == g.shape(source)
    else:
        is_idle = element_type(source) == element_type(value)
    return source if is_idle else None


def scaled_source(g: Builder, value: Value) -> tuple[Value, Value] | None:
    """`(x, factor)` if `value` is x times or over one number."""
    if (node := made_by(value, "Mul", "Div")) is None:
        return None
    left, right = operands(node, 2)
    if is_one_element(g, right, left):
        factor = as_float32_scalar(g, right)
        return left, g.Div(1.0, factor) if node.op_type == "Div" else factor
    if node.op_type == "Mul" and is_one_element(g, left, right):
        return right, as_float32_scalar(g, left)
    return None


def times(g: Builder, first: Value | None, second: Value | None) -> Value | None:
    return g.Mul(first, second) if first and second else first or second


def fill_of(g: Builder, node: ir.Node | None) -> Fill | None:
    """What a MaskedFill does, or a Where with one number on either side."""
    if node is None:
        return None
    if node.op_type == MASKED_FILL.name:
        x, mask, value = operands(node, 3)
        return Fill(x, mask, bool(node.attributes.get_int("invert", 0)), value)
    condition, chosen, other = operands(node, 3)
    mask, is_inverted = bare_mask(condition)
    for value, x, is_swapped in ((chosen, other, False), (other, chosen, True)):
        if is_one_element(g, value, x) or is_one_element(g, value, mask):
            return Fill(x, mask, is_inverted != is_swapped, value)
    return None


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
    """Take in as many of the nodes that make the scores as the op can express.

    `lift` turns each mask and bias that is found into the layout of those already taken in.
    """
    while is_private(logits.scores):
        earlier = _absorb_one(g, logits, through_casts, lift)
        if earlier is None:
            break
        logits = earlier
    return logits


def _absorb_one(g: Builder, logits: Logits, through_casts: bool, lift: Lift) -> Logits | None:
    scores = logits.scores
    if (source := unchanged_source(g, scores)) is not None:
        return logits.but(scores=source)
    if through_casts and (cast := made_by(scores, "Cast", "CastLike")):
        # Only upwards: a cast down could overflow.
        is_exact = element_type(cast.inputs[0]) == dtypes.FLOAT16
        return logits.but(scores=cast.inputs[0]) if is_exact else None
    if scaled := scaled_source(g, scores):
        return logits.but(scores=scaled[0], scale=times(g, logits.scale, scaled[1]))
    if fill := fill_of(g, made_by(scores, "Where", FILL_OP)):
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
    if logits.mask is not None and logits.fills == "bias":  # an additive mask, and this bias too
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
    if made_by(value, "MatMul"):
        return True
    node = made_by(value, "Add", "Sub", "Mul", "Div", "Cast", "Reshape", "Where", FILL_OP)
    return bool(node and depth and any(leads_to_product(each, depth - 1) for each in node.inputs))


def with_boolean_bias(g: Builder, logits: Logits) -> Logits:
    """An additive mask that was made from a boolean one, as that: a quarter of the memory."""
    bias = logits.bias
    if (cast := made_by(bias, "Cast")) and element_type(cast.inputs[0]) == dtypes.FLOAT16:
        bias = cast.inputs[0]
    if logits.mask is not None or not (fill := fill_of(g, made_by(bias, "Where", FILL_OP))):
        return logits
    x, mask, invert, value = fill
    if is_one_element(g, x, mask) and g.constant(value) == 0:
        x, invert, value = value, not invert, x
    is_zero = is_one_element(g, x, mask) and g.constant(x) == np.zeros(())
    return logits.but(
        mask=mask,
        invert=invert,
        fill=as_float32_scalar(g, value),
        bias=None if is_zero else as_float32(g, x),
        fills="bias",
    )

"""Nodes that work out, on each run and from the model's own masks, which rows are needed.

A row is needed if any query can see it as a key, or if something reads it after the last layer.
This is decided at run time, so the result is right for any mask.
"""

import functools
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.inference import constant_integers, shape_of
from opwright.graph.matching import operands
from opwright.graph.patterns import look_through
from opwright.models import dtypes
from opwright.models.graphs import describe, op_name
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION
from opwright.ops.builtin.masked_attention.packed import never_empty
from opwright.rewrites.fuse.attention.products import ATTENTION_OP
from opwright.rewrites.fuse.masked_fill import FILL_OP
from opwright.rewrites.fuse.padding.region import Region, masks_rows
from opwright.rewrites.lower.microsoft.attention import counted_mask

# With a fill this low, a masked key gets a weight of zero whatever the other scores are.
CERTAINLY_VANISHING = -1e30
# The fill of the oldest exports. It gives a weight of zero only if the scores are of ordinary size.
USUALLY_VANISHING = -1e4
_LONGEST_WAY_FROM_A_COUNT = 12


class Masking(NamedTuple):
    mask: Value | None
    invert: bool
    bias: Value | None
    blind_queries_spread: bool
    """Whether a query that sees no key matters even if its row is not needed."""


def unexpanded(value: Value | None) -> Value | None:
    return value and look_through(value, "Expand", "Identity")


def masking_of(g: Builder, attention: ir.Node, vanishing: float, is_inside: bool) -> Masking:
    _, _, _, _, fill, mask, bias, _ = MASKED_ATTENTION.padded(attention.inputs)
    if mask is None and bias is None:
        raise Decline(f"{describe(attention)} has no mask")
    if mask is not None and not g.known(fill) <= vanishing:
        raise Decline(f"a fill of {g.known(fill):g} may not make a padded key's weight zero")
    if mask and bias and attention.attributes.get_string("fills") == "scores":
        raise Decline(f"{describe(attention)} adds a bias after its fill")
    invert = bool(attention.attributes.get_int("invert", 0))
    # Scores of -inf give NaN, which a weight of zero in the next layer does not stop.
    is_guarded = attention.attributes.get_string("zeroes", "nothing") != "nothing"
    is_finite = is_guarded or (bias is None and g.known(fill) > -np.inf)
    return Masking(unexpanded(mask), invert, unexpanded(bias), not (is_inside and is_finite))


def attended(g: Builder, masking: Masking, vanishing: float) -> tuple[Value, Value]:
    """Which keys some query sees, and which queries see no key, as [batch, tokens]."""
    mask, invert, bias, _ = masking
    conditions = [] if mask is None else [mask if invert else g.Not(mask)]
    if bias is not None:
        conditions.append(g.Not(g.Less(bias, float(np.nextafter(np.float32(vanishing), 0)))))
    visible = g.with_rank(_countable(g, functools.reduce(g.And, conditions)), 4)
    is_seen = g.ReduceMax(never_empty(g, visible, 2), [1, 2], keepdims=0)
    sees_any = g.ReduceMax(never_empty(g, visible, 3), [3], keepdims=0)
    all_heads_see = g.cast(g.ReduceMin(sees_any, [1], keepdims=0), dtypes.BOOL)
    return g.cast(is_seen, dtypes.BOOL), g.Not(all_heads_see)


def any_token(g: Builder, flags: Value) -> Value:
    """From [batch, tokens] to [batch, 1]."""
    return g.cast(g.ReduceMax(never_empty(g, _countable(g, flags), 1), [1]), dtypes.BOOL)


def counted_tokens(g: Builder, region: Region, masking: Masking) -> list[Value]:
    """The tokens that the caller marked, where the model keeps only their number.

    It then hides the last tokens, whichever were marked, but only the unmarked may become zeros.
    """
    found: list[Value] = []
    level = [each for each in (masking.mask, masking.bias) if each]
    for _ in range(_LONGEST_WAY_FROM_A_COUNT):
        found += filter(None, map(counted_mask, level))
        makers = [node for each in level if (node := each.producer()) and node.op_type != "Shape"]
        level = list(dict.fromkeys(each for node in makers for each in node.inputs if each))
    masks = [each for each in dict.fromkeys(found) if g.shape(each) == region.tokens]
    return [g.cast(each, dtypes.BOOL) for each in masks]


def attends_across(region: Region, node: ir.Node, index: int) -> bool:
    """Whether other tokens, such as a decoder's, attend to the rows under a mask of their own."""
    if op_name(node) != ATTENTION_OP or index not in (1, 2):
        return False
    *_, mask, bias, spans = MASKED_ATTENTION.padded(node.inputs)
    has_same_batch = (shape_of(node.outputs[0]) or ())[:1] == region.tokens[:1]
    return spans is None and has_same_batch and not {mask, bias} & region.tainted


def _countable(g: Builder, flags: Value) -> Value:
    return g.cast(flags, dtypes.UINT8 if g.opset >= 12 else dtypes.INT32)


def not_finite(g: Builder, rows: Value) -> Value:
    """Which rows hold a NaN or an infinity. They affect the result even when they are masked."""
    return g.Not(g.Less(g.Abs(g.ReduceSum(rows, [2], keepdims=0)), np.inf))


def positions_read(node: ir.Node, index: int) -> list[int] | None:
    """The tokens that a Gather or a Slice takes, if those are fixed."""
    if node.op_type == "Gather" and index == 0 and node.attributes.get_int("axis") in (1, -2):
        positions: list[int] | None = constant_integers(node, 1, "indices")
        return positions
    if node.op_type == "Slice" and index == 0 and constant_integers(node, 3, "axes") in ([1], [-2]):
        bounds = [constant_integers(node, *place) for place in ((1, "starts"), (2, "ends"))]
        if bounds == [[0], [1]] and constant_integers(node, 4, "steps", [1]) == [1]:
            return [0]
    return None


def read_at_exit(g: Builder, region: Region, node: ir.Node, index: int, length: Value) -> Value:
    """The rows that affect the result of a node outside the region: [batch, tokens] or [tokens]."""
    if (positions := positions_read(node, index)) is not None:
        places = g.Add(positions, g.Mul([int(position < 0) for position in positions], length))
        is_read = g.Equal(g.Unsqueeze(places, [1]), g.Range(0, g.scalar(length), 1))
        return g.cast(g.ReduceMax(_countable(g, is_read), [0], keepdims=0), dtypes.BOOL)
    is_fill = op_name(node) == FILL_OP
    if not masks_rows(region, node, set(region.nodes)) or (is_fill and index != 0):
        raise Decline(f"{describe(node)} reads the padded rows")
    factor = look_through(operands(node, 2)[1 - index], functools.partial(_keeps_zeros, g))
    is_read = g.cast(factor, dtypes.BOOL)
    if is_fill and not node.attributes.get_int("invert", 0):
        is_read = g.Not(is_read)
    return g.cast(g.ReduceMax(_countable(g, is_read), [2], keepdims=0), dtypes.BOOL)


def _keeps_zeros(g: Builder, node: ir.Node) -> bool:
    """Whether the node's input, of rank 3, is zero exactly where its output is."""
    (source,) = operands(node, 1)
    is_exact = node.op_type == "Expand" or (
        node.op_type == "Cast" and not dtypes.is_float(g.dtype(source))
    )
    return is_exact and len(g.shape(source) or ()) == 3

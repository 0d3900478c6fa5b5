"""A convolution along time whose result is transposed, as in a speech model, as a product.

With the channels last, each window is a few whole rows. The product then takes its activation in,
and the Transpose moves to its input, where it may meet another convolution.
"""

import numpy as np
import onnx_ir as ir

from opwright.graph import gelu as gelu_op
from opwright.graph.builder import Value
from opwright.graph.constants import is_constant
from opwright.graph.patterns import Match, capture, constant, gelu, op, optional
from opwright.models import dtypes
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.linear.products import SMALLEST_SIDE
from opwright.rewrites.fuse.linear.weights import contents, is_replaceable, stored

_SWAP = [0, 2, 1]
# Each window is a copy, which costs little only beside the products for this many channels.
_FEWEST_FILTERS = 128
# The windows take this many times the input's memory, at most.
_MOST_OVERLAP = 3

_CONV = op.Conv("x", constant("weights"), optional("bias"), group=1).named("convolved")
_ACTIVATED = _CONV | op.Relu(_CONV).named("relu") | gelu(_CONV, approximate=capture("form"))
_TRANSPOSED = op.Transpose(_ACTIVATED, perm=_SWAP)
_SWAPPED = op.Transpose("by time", perm=_SWAP)


@rule(Stage.FUSE, "Transpose")
def convolve_by_product(g: Site, node: ir.Node) -> Replacement:
    """Write a convolution along time, whose channels are then put last, as a product."""
    if not (m := _TRANSPOSED.match(g, node.outputs[0])) or not _is_worth_it(g, m):
        return None
    filters, channels, length = m["weights"].const_value.shape
    rows = swapped["by time"] if (swapped := _SWAPPED.match(g, m["x"])) else None
    windows = _windows(g, m.node("convolved"), rows or g.Transpose(m["x"], perm=_SWAP), length)
    matrix = contents(g, m["weights"]).transpose(2, 1, 0).reshape(-1, filters)
    flat = g.Reshape(windows, [0, 0, length * channels])
    result = g.MatMul(flat, stored(g, matrix, m["weights"], "by_window"))
    result = g.Add(result, m["bias"]) if "bias" in m else result
    if "form" in m:
        return gelu_op.write(g, result, m["form"])
    return g.Relu(result) if "relu" in m else result


def _is_worth_it(g: Site, m: Match) -> bool:
    weights, get = m["weights"].const_value, attribute_values(m.node("convolved")).get
    filters, _, length = weights.shape
    return (
        g.dtype(m["weights"]) in (dtypes.FLOAT32, dtypes.FLOAT16)
        and is_replaceable(m["weights"])
        and not is_constant(m["x"], g.facts)
        and get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
        and filters >= _FEWEST_FILTERS
        and weights.size >= SMALLEST_SIDE**2
        and length <= _MOST_OVERLAP * get("strides", [1])[0]
    )


def _windows(g: Site, conv: ir.Node, rows: Value, length: int) -> Value:
    """From [batch, time, channels] to [batch, windows, length, channels]."""
    get = attribute_values(conv).get
    (stride,), (dilation,) = get("strides", [1]), get("dilations", [1])
    before, after = get("pads", [0, 0]) if get("auto_pad") != "VALID" else (0, 0)
    if (length, stride, before, after) == (1, 1, 0, 0):
        return rows
    rows = g.Pad(rows, [0, before, 0, 0, after, 0]) if before or after else rows
    starts = g.Range(0, g.scalar(g.Sub(g.size(rows, 1), (length - 1) * dilation)), stride)
    return g.Gather(rows, g.Add(g.Unsqueeze(starts, [1]), np.arange(length) * dilation), axis=1)

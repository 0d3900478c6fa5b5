"""Rotary position embedding."""

import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.matching import operands
from opwright.models.graphs import attribute_values
from opwright.ops.shapes import END
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower import attention_core as core
from opwright.rewrites.lower.reading import optional_inputs, widened


def rotate(g: Builder, heads: Value, cos: Value, sin: Value, is_interleaved: bool) -> Value:
    """Turn the leading pairs of [batch, heads, tokens, head size] by [batch, tokens, pairs]."""
    x = widened(g, heads)
    cos, sin = (g.Unsqueeze(g.cast(each, g.dtype(x)), [1]) for each in (cos, sin))
    pairs = g.size(cos, 3)
    turned = g.Mul(pairs, 2)
    if is_interleaved:
        real, imaginary = (g.Slice(x, [start], turned, [3], [2]) for start in (0, 1))
    else:
        real, imaginary = g.Slice(x, [0], pairs, [3]), g.Slice(x, pairs, turned, [3])
    parts = [
        g.Sub(g.Mul(real, cos), g.Mul(imaginary, sin)),
        g.Add(g.Mul(imaginary, cos), g.Mul(real, sin)),
    ]
    if is_interleaved:
        paired = g.Concat(*(g.Unsqueeze(part, [4]) for part in parts), axis=4)
        # onnxruntime turns a lone run-time size into -1, which fails when there are no tokens.
        is_static = g.constant(turned) is not None
        leading = [0, 0, 0] if is_static else g.Slice(g.Shape(x), [0], [3], [0])
        parts = [g.Reshape(paired, g.Concat(leading, turned, axis=0))]
    if g.constant(turned) is None or g.known(turned) != [g.dim(x, 3)]:
        parts.append(g.Slice(x, turned, [END], [3]))
    return g.cast(g.Concat(*parts, axis=3) if len(parts) > 1 else parts[0], g.dtype(heads))


def rotate_tokens(g: Builder, node: ir.Node, cos: Value, sin: Value, heads: int) -> Value:
    """The first input of either RotaryEmbedding op, whose heads may be merged, turned."""
    (x,) = operands(node, 1)
    get = attribute_values(node).get
    if turned := get("rotary_embedding_dim"):
        cos, sin = (
            each if g.dim(each, 2) == turned // 2 else g.Slice(each, [0], [turned // 2], [2])
            for each in (cos, sin)
        )
    if g.rank(x) == 4:
        return rotate(g, x, cos, sin, bool(get("interleaved")))
    if heads:
        split = core.split_heads(g, x, heads)
    else:  # every pair of a head is turned
        shape = g.Concat([0, 0, -1], g.Mul(g.size(cos, 2), 2), axis=0)
        split = core.heads_first(g, g.Reshape(x, shape))
    return core.merge_heads(g, rotate(g, split, cos, sin, bool(get("interleaved"))))


@rule(Stage.LOWER, "RotaryEmbedding")
def rotary_embedding_as_primitives(g: Site, node: ir.Node) -> Replacement:
    """Write RotaryEmbedding with Slice, Mul and Concat."""
    _, cos, sin = operands(node, 3)
    (positions,) = optional_inputs(node, 3, 4)
    if positions is not None:
        cos, sin = g.Gather(cos, positions), g.Gather(sin, positions)
    return rotate_tokens(g, node, cos, sin, node.attributes.get_int("num_heads", 0))

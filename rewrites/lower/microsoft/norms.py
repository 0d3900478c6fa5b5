"""Layer norms fused with what feeds them."""

import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering
from opwright.rewrites.lower.reading import (
    add_if_present,
    count_to,
    is_wanted,
    optional_inputs,
    outputs_for,
    widened,
)
from opwright.rewrites.lower.standard.norms import normalize, normalize_last_axis


@lowering(
    "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
)
def microsoft_skip_norm(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write the skip layer norms as Add and a norm."""
    x, skip, scale = operands(node, 3)
    centres = node.op_type == "SkipLayerNormalization"
    shift, bias = optional_inputs(node, 3, 5) if centres else [None, *optional_inputs(node, 3, 4)]
    epsilon, dtype = given["epsilon"], g.dtype(x)
    total = add_if_present(g, g.Add(widened(g, x), widened(g, skip)), bias)
    mean = inverse = None
    if is_wanted(node, 1) or is_wanted(node, 2):
        output, mean, inverse = normalize(
            g, total, scale, shift, axis=-1, epsilon=epsilon, centres=centres
        )
        inverse = g.cast(inverse, dtypes.FLOAT32)
        mean = g.cast(mean, dtypes.FLOAT32) if mean else g.ConstantOfShape(g.Shape(inverse))
    else:
        output = normalize_last_axis(g, total, scale, shift, epsilon=epsilon, centres=centres)
    return outputs_for(node, g.cast(output, dtype), mean, inverse, g.cast(total, dtype))


@lowering("EmbedLayerNormalization")
def microsoft_embed_norm(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write EmbedLayerNormalization as Gather, Add and a norm."""
    ids, segment_ids, words, places, segments, scale, shift, mask, positions = optional_inputs(
        node, 0, 9
    )
    if not (ids and words and places and scale) or (segment_ids is None) != (segments is None):
        raise Decline("it lacks an input")
    epsilon = given["epsilon"]
    total = widened(g, g.Gather(words, ids))
    total = add_if_present(g, total, g.Gather(places, positions or count_to(g, g.size(ids, 1))))
    total = add_if_present(g, total, segments and g.Gather(segments, segment_ids))
    output = normalize_last_axis(g, total, scale, shift, epsilon=epsilon, centres=True)
    if mask is None:
        lengths = g.Expand(g.const(0, dtypes.INT32), g.size(ids, 0))
    else:
        lengths = g.ReduceSum(g.cast(g.Equal(mask, 1), dtypes.INT32), [1], keepdims=0)
    dtype = g.dtype(words)
    return outputs_for(node, g.cast(output, dtype), lengths, g.cast(total, dtype))

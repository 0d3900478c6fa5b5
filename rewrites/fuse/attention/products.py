"""A softmax between two matrix products, as MaskedAttention."""

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import made_by, operands
from opwright.graph.patterns import (
    CASTS,
    Match,
    is_no_op,
    is_private,
    look_through,
    op,
    require_private,
    through,
)
from opwright.models import dtypes
from opwright.models.graphs import attribute_values, describe, element_type
from opwright.ops.builtin.masked_attention.definition import MASKED_ATTENTION, SWAP_HEADS_AND_TOKENS
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.fuse.attention import folded_heads
from opwright.rewrites.fuse.attention.logits import (
    PRODUCT_OPS,
    SCALED,
    SOFTMAX,
    Logits,
    absorb,
    factor_of,
    softmax_of,
    times,
    with_boolean_bias,
)
from opwright.rewrites.fuse.attention.operands import (
    Arranged,
    as_input,
    trace,
    without_repeated_heads,
)
from opwright.rewrites.lower.microsoft.activations import factors_of
from opwright.rewrites.lower.microsoft.coverage import COVERAGE

ATTENTION_OP = MASKED_ATTENTION.qualified_name
_ON_THE_WAY_TO_SOFTMAX = "Add Cast Div Identity MaskedFill Mul Reshape Softmax Where".split()
_ATTENTION = op(MASKED_ATTENTION)(...).named("heads")


def _casts_to_kernel_type(node: ir.Node) -> bool:
    return node.op_type in CASTS and element_type(node.outputs[0]) in MASKED_ATTENTION.types["T"]


def _has_the_weights_shape(g: Builder, m: Match) -> bool:
    return None not in (shape := g.shape(m.value) or (None,)) and shape == g.shape(m["weights"])


# A model that can also output its weights gives them heads, and folds those again.
_THERE_AND_BACK = op.Reshape(op.Reshape(SOFTMAX, ...), ...).where(_has_the_weights_shape)
_WEIGHTS = through(SOFTMAX | _THERE_AND_BACK, _casts_to_kernel_type)
_FOLDED_WEIGHTS = through(folded_heads.folding(_WEIGHTS).named("folded"), _casts_to_kernel_type)


@rule(Stage.FUSE, op.MatMul(_WEIGHTS | _FOLDED_WEIGHTS, "value"))
def fuse_masked_attention(g: Site, m: Match) -> Replacement:
    """Turn a softmax between two matrix products into MaskedAttention."""
    weights, value = operands(m.node(), 2)
    logits = absorb(g, softmax_of(g, m.node("weights")), through_casts=True)
    logits, batch_and_heads = folded_heads.unfold(g, logits, weights, "folded" in m)
    require_private(logits.scores, "the scores")
    if (product := made_by(logits.scores, *PRODUCT_OPS)) is None:
        maker = logits.scores.producer()
        raise Decline(f"the scores come from {describe(maker) if maker else 'outside the graph'}")
    query, key, factor = _factors(g, product)
    logits = logits.but(scale=times(g, logits.scale, factor))
    if is_constant(key, g.facts) or is_constant(value, g.facts):
        raise Decline("the keys or values are constants, for which the runtime's MatMul is faster")
    rank, ranks = g.rank(weights), [g.rank(each) for each in (query, key, value)]
    if not 2 <= min(ranks) <= max(*ranks, rank) <= 4:
        raise Decline("attention needs ranks from 2 to 4")
    rank = max(rank, *ranks)
    logits = with_boolean_bias(g, logits)

    if batch_and_heads is not None:
        lifted = [
            folded_heads.by_head(g, each, batch_and_heads, weights) for each in (query, key, value)
        ]
        result = attend(g, *_arranged(g, lifted), logits)
        result = g.Reshape(result, g.Concat([-1], g.size(result, 2), g.size(result, 3), axis=0))
    elif rank == 4:
        lifted = [g.with_rank(each, 4) for each in (query, key, value)]
        result = attend(g, *_arranged(g, lifted), logits)
    else:  # the op sees rank 3 as one head
        lifted = [g.with_rank(each, 3) for each in (query, key, value)]
        mask, bias = (_with_head_axis(g, each) for each in (logits.mask, logits.bias))
        result = attend(g, *_arranged(g, lifted), logits.but(mask=mask, bias=bias), True)
        result = g.Squeeze(result, [0]) if rank == 2 else result
    return g.cast(result, g.dtype(value))


def _factors(g: Site, product: ir.Node) -> tuple[Value, Value, Value | None]:
    """The two operands, and the scale of onnxruntime's own product."""
    if not product.domain:
        left, right = operands(product, 2)
        return left, right, None
    given = COVERAGE[product.op_type].checked_attributes(product)
    left, right = factors_of(g, product, given)
    return left, right, None if given["alpha"] == 1 else g.const(given["alpha"])


def _with_head_axis(g: Site, tensor: Value | None) -> Value | None:
    return g.Unsqueeze(tensor, [1]) if tensor is not None and g.rank(tensor) == 3 else tensor


def _arranged(g: Site, tensors: list[Value]) -> tuple[Arranged, Arranged, Arranged]:
    if len({g.dtype(each) for each in tensors}) > 1:
        tensors = [g.cast(each, dtypes.FLOAT32) for each in tensors]
    query = trace(g, tensors[0])
    key, value = trace(g, tensors[1], is_transposed=True), trace(g, tensors[2], takes_scale=False)
    heads = query.dims(g)[1]
    return query, without_repeated_heads(g, key, heads), without_repeated_heads(g, value, heads)


def attend(
    g: Site, query: Arranged, key: Arranged, value: Arranged, logits: Logits, merge: bool = False
) -> Value:
    queries, heads = as_input(g, query)
    keys, key_heads = as_input(g, key)
    values, value_heads = as_input(g, value, key_heads)
    logits = logits.but(scale=times(g, logits.scale, times(g, query.scale, key.scale)))
    result: Value = g.call(
        MASKED_ATTENTION,
        queries,
        keys,
        values,
        *logits.inputs(),
        heads=heads or 1,
        kv_heads=key_heads or value_heads or 1,
        merge_heads=int(merge),
        **logits.attributes(),
    )
    return result


@rule(Stage.FUSE, op(MASKED_ATTENTION)(SCALED, ...).shared())
def fuse_scaled_query(g: Site, m: Match) -> Replacement:
    """Let MaskedAttention apply a scale that the query got before its heads were split."""
    (query, key, value, scale), rest = operands(m.node(), 4), m.node().inputs[4:]
    if not is_private(query):
        return None
    inputs = m["x"], key, value, g.Mul(scale, factor_of(g, m)), *rest
    return [g.call(MASKED_ATTENTION, *inputs, **attribute_values(m.node()))]


@rule(Stage.FUSE, op.Transpose(_ATTENTION, perm=SWAP_HEADS_AND_TOKENS))
def fuse_merging_heads(g: Site, m: Match) -> Replacement:
    """Let MaskedAttention write its heads side by side, instead of transposing them after."""
    attention, sizes = m.node("heads"), [g.dim(m["heads"], 1), g.dim(m["heads"], 3)]
    if not all(isinstance(size, int) and size for size in sizes):
        raise Decline("the number of heads or their size is not fixed")
    attributes = attribute_values(attention) | {"merge_heads": 1}
    return g.Reshape(g.call(MASKED_ATTENTION, *attention.inputs, **attributes), [0, 0, *sizes])


def _keeps_leading_axes(g: Builder, m: Match) -> bool:
    return (sizes := g.constant(m["sizes"])) is not None and sizes[:2].tolist() == [0, 0]


_SPLIT = op.Reshape(_ATTENTION, "sizes").where(_keeps_leading_axes)


@rule(Stage.FUSE, op("Reshape", "Identity")(_SPLIT | _ATTENTION, ...).shared())
def fuse_reshaping_heads(g: Site, m: Match) -> Replacement:
    """Drop nodes that only restore the shape in which MaskedAttention wrote its result."""
    if m.value.is_graph_output() and m.node().op_type == "Identity":
        return None
    shape, leading = g.shape(m.value) or (None,), (g.shape(*operands(m.node(), 1)) or ())[:2]
    is_restored = None not in shape and shape == (*leading, *(g.shape(m["heads"]) or ())[2:])
    return [m["heads"]] if is_restored else None


@rule(Stage.FUSE, "Shape")
def shape_without_scores(g: Site, node: ir.Node) -> Replacement:
    """Take the shape of attention scores from the query and the key, so that they can fuse."""
    (scores,) = operands(node, 1)
    if not _reaches_softmax(scores):
        return None
    while scaled := SCALED.match(g, look_through(scores, is_no_op)):
        scores = scaled["x"]
    if (product := made_by(look_through(scores, is_no_op), *PRODUCT_OPS)) is None:
        return None
    query, key = (trace(g, each) for each in _factors(g, product)[:2])
    leading = query.dims(g)[:-2]
    if len(query.order) < 2 or None in leading or key.dims(g)[:-2] != leading:
        return None
    sizes = [g.size(query.source, axis) for axis in query.order[:-1]]
    sizes.append(g.size(key.source, key.order[-1]))
    chosen = sizes[node.attributes.get_int("start") : node.attributes.get_int("end")]
    return g.Concat(*chosen, axis=0) if chosen else None


def _reaches_softmax(value: Value, depth: int = 10) -> bool:
    return depth > 0 and any(
        use.node.op_type == "Softmax" or _reaches_softmax(use.node.outputs[0], depth - 1)
        for use in value.uses()
        if use.node.op_type in _ON_THE_WAY_TO_SOFTMAX
    )

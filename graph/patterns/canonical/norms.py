"""Layer norm and RMS norm over the last axis, with a scale for each feature."""

import functools

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import operands
from opwright.graph.patterns.leaves import scalar, through
from opwright.graph.patterns.looking import is_float_cast, is_widening
from opwright.graph.patterns.nodes import LAST_AXIS, CanonicalNode, CanonicalOp, is_last_axis, op
from opwright.graph.patterns.pattern import Match, Pattern
from opwright.graph.removal import is_read
from opwright.models import dtypes
from opwright.models.graphs import describe

_LAYER_NORM_OPS = ("LayerNormalization", "com.microsoft::SkipLayerNormalization")
_RMS_NORM_OPS = (
    "RMSNormalization",
    "SimplifiedLayerNormalization",
    "com.microsoft::SkipSimplifiedLayerNormalization",
)


def _mean(x: Pattern) -> Pattern:
    return op.ReduceMean(x, axes=LAST_AXIS, keepdims=1)


def _scaled_by_root_mean_square(x: Pattern) -> Pattern:
    square = op.Pow(x, 2) | op.Mul(x, x)
    variance = op.Add(_mean(square), scalar("epsilon"))
    root = op.Sqrt(variance)
    inverse = op.Reciprocal(root) | op.Div(1, root) | op.Pow(variance, -0.5)
    # A 16-bit model takes these steps in float32, and casts back before it scales.
    return op.Mul(through(op.Div(x, root) | op.Mul(x, inverse), is_float_cast), "scale")


def _has_bias_of_features(g: Builder, match: Match) -> bool:
    return len(g.shape(match["bias"]) or ()) == 1


def _is_without_bias(g: Builder, match: Match) -> bool:
    """Otherwise a rule would take the norm at its Mul, before the Add is visited."""
    adds = [use.node for use in match.value.uses() if use.node.op_type == "Add"]
    return not any(_WITH_BIAS.match(g, add.outputs[0]) for add in adds)


_X = through("x", is_widening)
_CENTRED = _scaled_by_root_mean_square(op.Sub(_X, _mean(_X)))
# A layer norm ends in an RMS norm. Replacing only that would keep a runtime from fusing the whole.
_RMS_NORM = _scaled_by_root_mean_square(_X).where(lambda g, m: not _CENTRED.match(g, m.value))
_WITH_BIAS = op.Add(_CENTRED, "bias").where(_has_bias_of_features)
_LAYER_NORM = _WITH_BIAS | _CENTRED.where(_is_without_bias)


def _read(spelled_out: Pattern, g: Builder, node: ir.Node) -> CanonicalNode | None:
    if node.op_type not in ("Add", "Mul"):
        found = _read_skip_norm(g, node) if node.domain else _read_norm(g, node)
    elif match := spelled_out.match_or_decline(g, node.outputs[0]):
        inputs = [_in_dtype_of(g, match["x"], match.value), match["scale"], match.get("bias")]
        epsilon = g.known(g.scalar(match["epsilon"]))
        found = CanonicalNode(inputs, {"epsilon": float(epsilon)}, match.nodes)
    else:
        return None
    x, *weights = filter(None, found.inputs)
    features = (g.dim(x, -1),)
    if None in features or any(g.shape(each) != features for each in weights):
        raise Decline("the norm's scale or bias is not known to have one value for each feature")
    if any(g.dtype(each) != g.dtype(x) for each in weights):
        raise Decline("the norm's scale or bias has another dtype than its input")
    return found


def _in_dtype_of(g: Builder, x: Value, result: Value) -> Value:
    before, after = g.dtype(x), g.dtype(result)
    if not dtypes.is_float(before) or (before != after and before.itemsize >= after.itemsize):
        raise Decline(f"the norm takes {before} and gives {after}")
    return g.cast(x, after)


def _read_norm(g: Builder, node: ir.Node) -> CanonicalNode:
    _require_no_statistics(node)
    if not is_last_axis(node.attributes.get_int("axis", -1), node.inputs[0]):
        raise Decline(f"{describe(node)} is not over the last axis alone")
    if node.attributes.get_int("stash_type", 1) != ir.DataType.FLOAT:
        raise Decline(f"{describe(node)} does not compute in float32")
    epsilon = node.attributes.get_float("epsilon", 1e-5)
    return CanonicalNode(node.inputs, {"epsilon": epsilon}, [node])


def _read_skip_norm(g: Builder, node: ir.Node) -> CanonicalNode:
    """onnxruntime's norms of a sum, which they also give as their fourth output."""
    _require_no_statistics(node)
    x, skip, scale = operands(node, 3)
    later = [*node.inputs[3:], None, None]
    shift, bias = later[:2] if node.op_type == "SkipLayerNormalization" else (None, later[0])
    total = g.Add(g.Add(x, bias) if bias else x, skip)
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    return CanonicalNode([total, scale, shift], {"epsilon": epsilon}, [node], [None, None, total])


def _require_no_statistics(node: ir.Node) -> None:
    if any(map(is_read, node.outputs[1:3])):
        raise Decline(f"the mean or the deviation of {describe(node)} is read")


layer_norm = CanonicalOp(
    "LayerNorm",
    ("Add", "Mul", *_LAYER_NORM_OPS),
    ("epsilon",),
    functools.partial(_read, _LAYER_NORM),
    signs=("ReduceMean", *_LAYER_NORM_OPS),
)
rms_norm = CanonicalOp(
    "RMSNorm",
    ("Mul", *_RMS_NORM_OPS),
    ("epsilon",),
    functools.partial(_read, _RMS_NORM),
    signs=("ReduceMean", *_RMS_NORM_OPS),
)

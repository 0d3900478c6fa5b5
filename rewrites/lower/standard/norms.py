"""Layer normalisation, with and without centring."""

from typing import NamedTuple

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule
from opwright.rewrites.lower.reading import (
    add_if_present,
    optional_inputs,
    outputs_for,
    settings,
    widened,
)


class Normalized(NamedTuple):
    output: Value
    mean: Value | None
    inverse_deviation: Value


def standardize(
    g: Builder, x: Value, axes: list[int], epsilon: float, *, centres: bool
) -> Normalized:
    mean = None
    if centres:
        mean = g.ReduceMean(x, axes)
        x = g.Sub(x, mean)
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Mul(x, x), axes), epsilon))
    return Normalized(g.Div(x, deviation), mean, g.Reciprocal(deviation))


def normalize(
    g: Builder,
    x: Value,
    scale: Value,
    bias: Value | None,
    *,
    axis: int,
    epsilon: float,
    centres: bool,
) -> Normalized:
    """Over the axes from `axis` on, in primitive ops. The output has the dtype of `scale`."""
    axes = list(range(axis, 0 if axis < 0 else g.rank(x)))
    plain = standardize(g, widened(g, x), axes, epsilon, centres=centres)
    scaled = g.Mul(plain.output, g.cast(scale, g.dtype(plain.output)))
    return plain._replace(output=g.cast(add_if_present(g, scaled, bias), g.dtype(scale)))


def normalize_last_axis(
    g: Builder, x: Value, scale: Value, bias: Value | None, *, epsilon: float, centres: bool
) -> Value:
    """With one standard node where the model's opset has it. The output has the dtype of `x`."""
    scale, bias = g.cast(scale, g.dtype(x)), bias and g.cast(bias, g.dtype(x))
    if centres and g.opset >= 17:
        return g.LayerNormalization(x, scale, bias, epsilon=epsilon)
    if not centres and bias is None and g.opset >= 23:
        return g.RMSNormalization(x, scale, epsilon=epsilon)
    return normalize(g, x, scale, bias, axis=-1, epsilon=epsilon, centres=centres).output


@rule(Stage.LOWER, "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def norm_as_primitives(g: Site, node: ir.Node) -> Replacement:
    """Write a layer norm or an RMS norm, ONNX's or onnxruntime's, with ReduceMean and Sqrt."""
    x, scale = operands(node, 2)
    (bias,) = optional_inputs(node, 2, 3)
    given = settings(node, axis=-1, epsilon=1e-5, stash_type=1)
    stash_type = ir.DataType(given.pop("stash_type")).numpy()
    if not dtypes.is_float(stash_type):
        raise Decline(f"its stash_type is {stash_type}")
    if stash_type == dtypes.FLOAT64:
        x = g.cast(x, stash_type)
    centres = node.op_type == "LayerNormalization"
    output, *statistics = normalize(g, x, scale, bias, centres=centres, **given)
    return outputs_for(node, output, *(g.cast(each, stash_type) for each in statistics if each))

"""GroupNorm, SkipGroupNorm and BiasAdd, which onnxruntime's optimiser for diffusion models writes.

They have no CPU kernels, so each has a NumPy reference for verification.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.graph.matching import operands
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering
from opwright.rewrites.lower.microsoft.layout import to_channels_first, to_channels_last
from opwright.rewrites.lower.quantization import along_axis
from opwright.rewrites.lower.reading import add_if_present, optional_inputs, outputs_for, widened


def _group_norm_in_numpy(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    get = attribute_values(node).get
    wide: list[Any] = [None if each is None else each.astype(np.float64) for each in inputs]
    x, gamma, beta, skip, bias = wide + [None] * (5 - len(wide))
    channel_axis = -1 if get("channels_last", 1) else 1
    total = np.moveaxis(x, channel_axis, -1)
    if skip is not None:
        total = total + (
            skip[:, None, None] if skip.ndim == 2 else np.moveaxis(skip, channel_axis, -1)
        )
    total = total if bias is None else total + bias
    grouped = total.reshape(len(total), -1, get("groups"), total.shape[-1] // get("groups"))
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    spread = np.sqrt(grouped.var((1, 3), keepdims=True) + get("epsilon", 1e-5))
    y = (centred / spread).reshape(total.shape) * gamma + beta
    y = y * (1 + np.tanh(y / 2)) / 2 if get("activation") else y
    results = [np.moveaxis(each, -1, channel_axis) for each in (y, total)[: len(node.outputs)]]
    return [np.ascontiguousarray(each, inputs[0].dtype) for each in results]


@lowering("GroupNorm", "SkipGroupNorm", reference=_group_norm_in_numpy)
def microsoft_group_norm(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write GroupNorm and SkipGroupNorm with InstanceNormalization."""
    narrow, gamma, beta = operands(node, 3)
    skip, bias = optional_inputs(node, 3, 5)
    is_last, groups, dtype = given["channels_last"], given["groups"], g.dtype(narrow)
    if given["activation"] not in (0, 1) or groups < 1:
        raise Decline("its activation or its number of groups is not supported")
    if g.rank(narrow) != 4:
        raise Decline("its input is not of rank 4")
    x = widened(g, narrow)
    rank, channel_axis = g.rank(x), -1 if is_last else 1
    if skip is not None and g.rank(skip) == 2:
        skip = g.Unsqueeze(skip, [1, 2] if is_last else [2, 3])
    total = add_if_present(g, x, skip)
    total = add_if_present(g, total, bias and along_axis(g, bias, channel_axis, rank))
    image, ones = to_channels_first(g, total, is_last), np.ones(groups, g.dtype(x))
    grouped = g.Reshape(image, [0, groups, -1])
    normal = g.InstanceNormalization(grouped, ones, 0 * ones, epsilon=given["epsilon"])
    gamma, beta = (along_axis(g, g.cast(each, g.dtype(x)), 1, rank) for each in (gamma, beta))
    y = g.Add(g.Mul(g.Reshape(normal, g.Shape(image)), gamma), beta)
    if given["activation"]:
        y = g.Mul(y, g.Sigmoid(y))
    return outputs_for(node, g.cast(to_channels_last(g, y, is_last), dtype), g.cast(total, dtype))


@lowering("BiasAdd", reference=lambda node, inputs: [inputs[0] + inputs[1] + inputs[2]])
def microsoft_bias_add(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write BiasAdd as two Adds."""
    x, bias, skip = operands(node, 3)
    return g.Add(g.Add(x, bias), skip)

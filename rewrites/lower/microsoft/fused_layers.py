"""Convolutions, Gemm and pools as onnxruntime's optimiser saves them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models.interpreter import run_on_onnxruntime
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import DOMAIN, Attributes, lowering, window_of
from opwright.rewrites.lower.microsoft.layout import to_channels_first, to_channels_last
from opwright.rewrites.lower.reading import add_if_present, optional_inputs

# The activations that can be fused, each with its parameters in the order of `activation_params`.
_PARAMETERS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}


def _activated(g: Site, x: Value, name: str | None, given: Mapping[str, float | None]) -> Value:
    if name is None:
        return x
    if name not in _PARAMETERS:
        raise Decline(f"its activation {name} is not supported")
    parameters = {each: given.get(each) for each in _PARAMETERS[name]}
    if None in parameters.values():
        raise Decline(f"it lacks a parameter of its activation {name}")
    if name == "Clip":
        return g.Clip(x, *parameters.values())
    if name in ("ParametricSoftplus", "ScaledTanh"):
        curve = g.Tanh if name == "ScaledTanh" else g.Softplus
        return g.Mul(curve(g.Mul(x, parameters["beta"])), parameters["alpha"])
    return g.multi(name, 1, x, **parameters)[0]


@lowering("FusedConv")
def microsoft_fused_conv(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write FusedConv as Conv, Add and its activation."""
    bias, residual = optional_inputs(node, 2, 4)
    y = add_if_present(g, g.Conv(*operands(node, 2), bias, **window_of(node)), residual)
    names = _PARAMETERS.get(given["activation"], ())
    parameters = dict(zip(names, given["activation_params"] or (), strict=False))
    return _activated(g, y, given["activation"], parameters)


@lowering("FusedGemm")
def microsoft_fused_gemm(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write FusedGemm as Gemm and its activation."""
    (bias,) = optional_inputs(node, 2, 3)
    g.require_opset(11 if bias is None else 0)
    factors = {name: given[name] for name in ("alpha", "beta", "transA", "transB")}
    parameters = {name: given[f"activation_{name}"] for name in ("alpha", "beta", "gamma")}
    y = g.Gemm(*operands(node, 2), bias, **factors)
    return _activated(g, y, given["activation"], parameters)


def _on_the_channels_first_kernel(node: ir.Node, inputs: Sequence[Any]) -> list[Any]:
    """These have no CPU kernel, but FusedConv computes the same in the other layout."""
    moved = [
        each if each is None or each.ndim == 1 else np.moveaxis(each, -1, 1).astype(np.float32)
        for each in inputs
    ]
    arrays = [None if each is None else np.ascontiguousarray(each, np.float32) for each in moved]
    values = [None if each is None else ir.Value(name=f"x{i}") for i, each in enumerate(arrays)]
    twin = ir.Node(DOMAIN, "FusedConv", values, node.attributes.values(), outputs=[ir.val("y")])
    (y,) = run_on_onnxruntime(twin, arrays, {"": 17, DOMAIN: 1})
    return [np.ascontiguousarray(np.moveaxis(y, 1, -1), inputs[0].dtype)]


@lowering("NhwcConv", "NhwcFusedConv", reference=_on_the_channels_first_kernel)
def microsoft_nhwc_conv(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write a convolution whose channels come last as FusedConv between transposes."""
    x, weights = (to_channels_first(g, each) for each in operands(node, 2))
    bias, residual = optional_inputs(node, 2, 4)
    inputs = [x, weights, bias, residual and to_channels_first(g, residual)]
    twin = g.emit(DOMAIN, "FusedConv", inputs, list(node.attributes.values()), 1)[0]
    return to_channels_last(g, twin)


@lowering("NhwcMaxPool")
def microsoft_nhwc_max_pool(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write NhwcMaxPool as MaxPool between transposes."""
    g.require_opset(12)  # for 8-bit integers
    x = to_channels_first(g, operands(node, 1)[0])
    return to_channels_last(g, g.MaxPool(x, **window_of(node)))

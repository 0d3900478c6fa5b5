"""Ops that onnxruntime had before ONNX adopted them, or that are one standard op renamed."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering
from opwright.rewrites.lower.reading import optional_inputs


@lowering("ExpandDims")
def microsoft_expand_dims(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write ExpandDims as Unsqueeze."""
    x, axis = operands(node, 2)
    return g.Unsqueeze(x, g.vector(axis))


@lowering("GatherND")
def microsoft_gather_nd(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write onnxruntime's GatherND as ONNX's."""
    data, indices = operands(node, 2)
    return g.GatherND(data, g.cast(indices, dtypes.INT64))


@lowering("GridSample")
def microsoft_grid_sample(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write onnxruntime's GridSample as ONNX's."""
    mode = given["mode"] if g.opset < 20 else given["mode"].removeprefix("bi")
    return g.GridSample(*operands(node, 2), **given | {"mode": mode})


@lowering("Pad")
def microsoft_pad(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write onnxruntime's Pad as ONNX's."""
    (x, pads), (fill,) = operands(node, 2), optional_inputs(node, 2, 3)
    return g.Pad(x, g.vector(pads), fill and g.scalar(fill), mode=given["mode"])


@lowering("Range")
def microsoft_range(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write onnxruntime's Range as ONNX's."""
    (step,) = optional_inputs(node, 2, 3)
    return g.Range(*map(g.scalar, operands(node, 2)), 1 if step is None else g.scalar(step))


@lowering("Trilu")
def microsoft_trilu(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write onnxruntime's Trilu as ONNX's."""
    (diagonal,) = optional_inputs(node, 1, 2)
    return g.Trilu(*operands(node, 1), diagonal and g.scalar(diagonal), upper=given["upper"])

"""Mending what PyTorch writes around its ATen nodes that is not valid ONNX."""

import numpy as np
import onnx
import onnx_ir as ir

from opwright.models.graphs import all_nodes, to_tensor


def forget_untyped_sequences(graph: onnx.GraphProto) -> None:
    """Leave out the type of a sequence that does not say what it holds."""
    for value in (*graph.input, *graph.value_info, *graph.output):
        if _is_vague(value.type):
            value.ClearField("type")
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                forget_untyped_sequences(attribute.g)


def _is_vague(type_: onnx.TypeProto) -> bool:
    kind = type_.WhichOneof("value")
    if kind not in ("sequence_type", "optional_type"):
        return False
    inner = getattr(type_, kind).elem_type
    is_untyped = (
        inner.WhichOneof("value") in (None, "tensor_type") and not inner.tensor_type.elem_type
    )
    return is_untyped or _is_vague(inner)


def wrap_string_constants(model: ir.Model) -> None:
    """Make a tensor of a Constant's `value` that is bare text."""
    for node in all_nodes(model):
        attribute = node.attributes.get("value") if node.op_type == "Constant" else None
        if attribute is not None and attribute.type == ir.AttributeType.STRING:
            node.attributes.add(ir.AttrTensor("value", to_tensor(np.array(attribute.value))))

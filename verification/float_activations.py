"""MatMulNBits at accuracy_level 4, which lets a runtime round activations to 8 bits, or not.

Only onnxruntime's CPU provider is sure to. A result that may not is compared without that rounding.
"""

import onnx_ir as ir

from opwright.models.graphs import all_nodes

_EIGHT_BITS = 4


def _rounding_nodes(model: ir.Model) -> list[ir.Node]:
    if "com.microsoft" not in model.opset_imports:
        return []
    products = (node for node in all_nodes(model) if node.op_type == "MatMulNBits")
    return [node for node in products if node.attributes.get_int("accuracy_level") == _EIGHT_BITS]


def with_float_activations(model: ir.Model) -> ir.Model:
    """The model itself if it has no such node, or else a copy."""
    if not _rounding_nodes(model):
        return model
    copy = model.clone()
    for node in _rounding_nodes(copy):
        del node.attributes["accuracy_level"]
    return copy

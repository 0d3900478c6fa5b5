"""Finding the overload that an ATen node calls, and what it passes for each argument."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.facts import is_sequence, shape_of
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.graphs import attribute_values, element_type, op_name, to_array
from opwright.rewrites.recognize.aten.schemas import Argument, Schema

# The position of an input, the contents of an attribute or of a default, or None.
Source: TypeAlias = int | Array | None

UNPACKED = "_outputs"
QUANTIZED = "_quantized"
"""Marks a node whose last two inputs are the scale and the zero point of its first."""
_NOT_ARGUMENTS = ("operator", "overload_name", UNPACKED, QUANTIZED)

_OVERLOAD_ALIASES = {
    # The exporter looks up the name after it has turned numbers into tensors, and finds these.
    "max.out": "dim",
    "min.out": "dim",
    # These in-place forms name their overloads differently. The exporter may drop the underscore.
    "floor_divide.Tensor": "default",
    "floor_divide_.Tensor": "default",
    "pow.Tensor": "Tensor_Tensor",
    "pow_.Tensor": "Tensor_Tensor",
    "pow_.Scalar": "Tensor_Scalar",
    "transpose_.default": "int",
}
_NUMBERS = ("bool", "int", "float")
_KINDS = {
    "Scalar": _NUMBERS,
    "float": _NUMBERS,
    "bool": ("bool",),
    "str": ("str",),
    "Device": ("str",),
}


def bind(
    node: ir.Node, inputs: Sequence[Any], overloads: Sequence[Schema]
) -> tuple[Schema, list[Source]]:
    """`inputs` are values of the graph or, in a reference, their contents."""
    attributes = {
        key: to_array(value) if isinstance(value, ir.TensorProtocol) else np.asarray(value)
        for key, value in attribute_values(node).items()
        if key not in _NOT_ARGUMENTS
    }
    count = len(inputs) + len(attributes)
    matches, mismatches = [], []
    for schema in _candidates(node, overloads):
        try:
            sources = _match(schema, inputs, attributes, len(node.outputs))
        except Decline as reason:
            if schema.is_handled:
                mismatches.append(f"{schema} {reason}")
            continue
        if schema.is_handled:
            matches.append((schema, sources))
        elif len(schema.arguments) == count:
            raise Decline(f"it may be a call of {schema}, which is not supported")
    if not matches:
        raise Decline(f"it fits no supported overload: {'; '.join(mismatches)}")
    # Exporters write every argument, so an overload that needs no default is the one they mean.
    return min(matches, key=lambda match: len(match[0].arguments) != count)


def _candidates(node: ir.Node, overloads: Sequence[Schema]) -> Sequence[Schema]:
    """An empty name says nothing: the exporter writes one whenever its own look-up fails."""
    if not (name := str(attribute_values(node).get("overload_name") or node.overload)):
        return overloads
    wanted = _OVERLOAD_ALIASES.get(f"{op_name(node).removeprefix('aten::')}.{name}", name)
    if not (named := [each for each in overloads if each.overload == wanted and each.is_handled]):
        raise Decline(f"its overload {name!r} is not supported")
    return named


def _match(
    schema: Schema, inputs: Sequence[Any], attributes: dict[str, Array], output_count: int
) -> list[Source]:
    if unknown := attributes.keys() - {argument.name for argument in schema.arguments}:
        raise Decline(f"has no argument {min(unknown)!r}")
    # The inputs are, in order, the arguments that no attribute gives.
    remaining = [each.name for each in schema.arguments if each.name not in attributes]
    if len(inputs) > len(remaining):
        raise Decline(f"has no argument for input {len(remaining)}")
    positions = {remaining[index]: index for index, each in enumerate(inputs) if each is not None}
    sources: list[Source] = []
    for argument in schema.arguments:
        if argument.name in attributes:
            sources.append(attributes[argument.name])
            fits = _fits(argument, attributes[argument.name], is_attribute=True)
        elif argument.name in positions:
            sources.append(positions[argument.name])
            fits = _fits(argument, inputs[positions[argument.name]], is_attribute=False)
        elif argument.is_required:
            raise Decline(f"needs the argument {argument.name!r}")
        else:
            sources.append(None if argument.default is None else np.asarray(argument.default))
            fits = True
        if not fits:
            raise Decline(f"needs {argument.name!r} to be of type {argument.type}")
    if schema.result_count not in (None, output_count):
        raise Decline(f"has {schema.result_count} outputs, not {output_count}")
    return sources


def _fits(argument: Argument, given: Any, is_attribute: bool) -> bool:
    """A dtype or a rank that is unknown fits anything."""
    item, is_list_type, length = argument.type.partition("[")
    if argument.type == "t" or (isinstance(given, Value) and given.type is None):
        return True
    if isinstance(given, list) or (isinstance(given, Value) and is_sequence(given)):
        return bool(is_list_type) and item in ("t", "Tensor", "Tensor?")
    is_value = isinstance(given, Value)
    dtype, shape = (
        (element_type(given), shape_of(given)) if is_value else (given.dtype, given.shape)
    )
    kind = dtype and ("float" if dtypes.is_float(dtype) else _kind_of(dtype.kind))
    if item in ("Tensor", "Tensor?"):
        return not is_list_type and kind != "str"
    # A list of a declared length, such as int[1], may be given as one number.
    ranks = (0,) if not is_list_type else (1,) if length == "]" else (0, 1)
    if shape is not None and len(shape) not in ranks:
        return False
    if item == "bool" and is_attribute:  # ONNX has no attributes of type bool
        return given.item() in (0, 1)
    # The exporter writes an empty list as floats.
    return item == "t" or shape == (0,) or kind in (None, *_KINDS.get(item, ("int",)))


def _kind_of(numpy_kind: str) -> str:
    return {"b": "bool", "i": "int", "u": "int", "c": "complex"}.get(numpy_kind, "str")

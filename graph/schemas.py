"""What ONNX's own schemas say about an op at a given opset."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from onnx.defs import OpSchema
from onnxruntime.capi import _pybind_state

OLDEST_OPSET = 7
NEWEST_OPSET = onnx.defs.onnx_opset_version()

_REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare"]
# The opset in which an op's attributes became the inputs after its first, and their old names.
FORMER_ATTRIBUTES: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
    **{f"Reduce{name}": (18, ("axes",)) for name in _REDUCTIONS},
}


@functools.cache
def find(op_type: str, opset: int, domain: str = "") -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def own_schemas() -> dict[tuple[str, str], Any]:
    """Those that onnxruntime knows, by domain and op."""
    return {(each.domain, each.name): each for each in _pybind_state.get_all_operator_schema()}


def first_opset(op_type: str, attributes: Collection[str], start: int) -> int | None:
    """The first opset from `start` on in which the op exists and has these attributes."""
    for opset in range(start, NEWEST_OPSET + 1):
        schema = find(op_type, opset)
        if schema is not None and all(name in schema.attributes for name in attributes):
            return opset
    return None


@functools.cache
def _formal_types(schema: OpSchema) -> tuple[list[str], list[str]]:
    return [each.type_str for each in schema.inputs], [each.type_str for each in schema.outputs]


def input_type_names(schema: OpSchema, count: int) -> list[str]:
    """The type variable, or the fixed type, of each of a node's inputs."""
    return _stretched(_formal_types(schema)[0], count)


def typed_values(schema: OpSchema, node: ir.Node) -> Iterator[tuple[str, ir.Value]]:
    """Each input and output of the node whose type is known, with the schema's name for it."""
    for names, values in zip(_formal_types(schema), (node.inputs, node.outputs), strict=True):
        for name, value in zip(_stretched(names, len(values)), values, strict=False):
            if value is not None and value.dtype:
                yield name, value


def _stretched(names: Sequence[str], count: int) -> list[str]:
    return [*names, *list(names[-1:]) * (count - len(names))][:count]


def type_text(type_: ir.TypeProtocol | None) -> str:
    """A type as schemas spell it, such as "seq(tensor(float))"."""
    if type(type_) is ir.TensorType:  # nearly all are, and a large model asks a million times
        return _tensor_text(type_.dtype)
    if isinstance(type_, ir.SequenceType | ir.OptionalType):
        kind = "seq" if isinstance(type_, ir.SequenceType) else "optional"
        return f"{kind}({type_text(type_.elem_type)})"
    return _tensor_text(type_.dtype) if type_ else "unknown"


@functools.cache
def _tensor_text(dtype: ir.DataType) -> str:
    return f"tensor({dtype.name.lower()})" if dtype else "unknown"

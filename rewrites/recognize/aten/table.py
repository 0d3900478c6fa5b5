"""An ATen operator is one entry: its name, its NumPy meaning and how to write it in ONNX.

Both functions take the operator's arguments as PyTorch declares them. Exporters pass those as
inputs or, in older files, as attributes, which arrive under their names. The annotations of the
function that writes ONNX decide what both functions get:

- `Value`: a value of the graph, or in the reference an array;
- `Term`: the same, or a Python number where the PyTorch code had one;
- `int`, `float`, `bool`, `str` or `list[int]`: a constant, as that type.

A keyword `count` gets the number of outputs of an operator whose list of results was unpacked.
Either function raises ValueError for a call that PyTorch refuses.
"""

import inspect
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.models.graphs import attribute_values, op_name, to_array
from opwright.ops.graph.builder import Decline, Value
from opwright.rewrites.editing import RULE_KEY
from opwright.rewrites.matching import made_by, operands
from opwright.rewrites.rule import Replacement, Rule, Site, Stage

Number: TypeAlias = bool | int | float
Term: TypeAlias = Value | Number
Convert: TypeAlias = Callable[..., Replacement]

_UNPACKED = "_outputs"
_BOOKKEEPING = ("operator", "overload_name", _UNPACKED)
# Overloads that share an entry here have their own names for one argument.
_SYNONYMS = {"split_size": "sizes", "split_sizes": "sizes", "sections": "where", "indices": "where"}
_NUMBER_TYPES = (ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.DOUBLE)


def aten(name: str, reference: Callable[..., Any], *aliases: str) -> Callable[[Convert], Rule]:
    """Make a rule of `convert(g, *arguments)`, for the operator and for its in-place form.

    A reference returns an array, a tuple of outputs, or a list for one output that is a sequence.
    """

    def make(convert: Convert) -> Rule:
        entry = _Entry(name, reference, convert)
        roots = tuple(f"aten::{each}{tail}" for each in (name, *aliases) for tail in ("", "_"))
        label = f"aten-{name.strip('_').replace('_', '-').lower()}"
        summary = f"Recognise PyTorch's {name.strip('_')}."
        return Rule(label, summary, Stage.RECOGNIZE, roots, entry.apply, entry.evaluate)

    return make


class _Entry:
    def __init__(self, name: str, reference: Callable[..., Any], convert: Convert) -> None:
        self._name, self._reference, self._convert = name, reference, convert
        _, *parameters = inspect.signature(convert, eval_str=True).parameters.values()
        self._signature = inspect.Signature(parameters)

    def apply(self, g: Site, node: ir.Node) -> Replacement:
        keywords = {key: g.const(value) for key, value in _keywords(node).items()}
        try:
            bound = self._bind(node, node.inputs, keywords, g.known)
            if "count" in self._signature.parameters and _is_unpacked(node):
                bound.arguments["count"] = len(node.outputs)
            result = self._convert(g, *bound.args, **bound.kwargs)
        except ValueError as error:
            raise Decline(f"{error}, which PyTorch refuses too") from error
        if isinstance(result, Value) and _is_in_place(node):
            result = g.cast(result, g.dtype(*operands(node, 1)))
        return result

    def evaluate(self, node: ir.Node, inputs: Sequence[Any]) -> Sequence[Any]:
        bound = self._bind(node, inputs, _keywords(node), lambda array: np.asarray(array).tolist())
        bound.apply_defaults()
        bound.arguments.pop("count", None)
        result = self._reference(*bound.args, **bound.kwargs)
        if isinstance(result, list) and _is_unpacked(node):
            if len(result) != len(node.outputs):
                raise ValueError(f"it makes {len(result)} pieces, expected {len(node.outputs)}")
            return result
        if isinstance(result, np.ndarray | np.generic) and _is_in_place(node):
            result = result.astype(inputs[0].dtype)
        return result if isinstance(result, tuple) else [result]

    def _bind(
        self,
        node: ir.Node,
        inputs: Sequence[Any],
        keywords: Mapping[str, Any],
        read: Callable[[Any], Any],
    ) -> inspect.BoundArguments:
        # The inputs are the arguments that no attribute gives.
        names = [name for name in self._signature.parameters if name not in keywords]
        try:
            if keywords and len(inputs) <= len(names):
                bound = self._signature.bind(**dict(zip(names, inputs, strict=False)), **keywords)
            else:
                bound = self._signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise Decline(f"its arguments are not those of aten::{self._name}: {error}") from error
        sources = dict(zip(names, node.inputs, strict=False))
        for key, given in bound.arguments.items():
            parameter = self._signature.parameters[key]
            kinds = _alternatives(parameter.annotation)
            if parameter.kind is parameter.VAR_POSITIONAL:
                continue
            if given is None:
                if parameter.default is parameter.empty and type(None) not in kinds:
                    raise Decline(f"its argument {key} is missing")
                bound.arguments[key] = (
                    None if parameter.default is parameter.empty else parameter.default
                )
            elif Value not in kinds:
                bound.arguments[key] = _as_constant(read(given), kinds[0], key)
            elif float in kinds and (key in keywords or _is_python_number(sources[key])):
                bound.arguments[key] = read(given)
        return bound


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def _as_constant(given: Any, kind: Any, name: str) -> Any:
    items = np.ravel(given).tolist()
    if kind == list[int]:
        return list(map(int, items))
    if len(items) != 1:
        raise Decline(f"its argument {name} has {len(items)} elements instead of one")
    return items[0].decode() if isinstance(items[0], bytes) else kind(items[0])


def _is_python_number(value: Value | None) -> bool:
    """Exporters write one as a Constant of rank 0 in the widest dtype of its kind."""
    node = made_by(value, "Constant")
    if node is None or RULE_KEY in node.metadata_props:
        return False
    tensor = ir.convenience.get_const_tensor(node.outputs[0])
    return tensor is not None and not len(tensor.shape) and tensor.dtype in _NUMBER_TYPES


def _is_unpacked(node: ir.Node) -> bool:
    return _UNPACKED in node.attributes or len(node.outputs) > 1


def _is_in_place(node: ir.Node) -> bool:
    name = op_name(node).removeprefix("aten::")
    return name.startswith("__i") if name.startswith("__") else name.endswith("_")


def _keywords(node: ir.Node) -> dict[str, Any]:
    return {
        _SYNONYMS.get(key, key): to_array(value)
        if isinstance(value, ir.TensorProtocol)
        else np.asarray(value)
        for key, value in attribute_values(node).items()
        if key not in _BOOKKEEPING
    }

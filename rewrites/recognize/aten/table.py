"""An ATen operator is one entry: its name, its NumPy meaning and how to write it in ONNX.

`binding.py` matches a node to one of PyTorch's schemas, which also supply the defaults. Each
argument then goes to the parameter of the same name, or else to the one at the same position.
A parameter that the overload lacks gets its own default, or None. The annotations of the function
that writes ONNX decide what both functions get:

- `Value`: a value of the graph, or in the reference an array;
- `Term`: the same, or a number where the PyTorch code had one;
- `int`, `float`, `bool`, `str` or `list[int]`: a constant, as that type.

A keyword `count` gets the number of outputs of an operator whose list of results was unpacked.
Either function raises ValueError for a call that PyTorch refuses.
"""

import inspect
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import made_by, operands
from opwright.models.dtypes import Array
from opwright.models.graphs import op_name
from opwright.rewrites.engine.editing import RULE_KEY
from opwright.rewrites.engine.rule import Replacement, Rule, Site, Stage, known_if_users
from opwright.rewrites.recognize.aten.binding import QUANTIZED, UNPACKED, bind
from opwright.rewrites.recognize.aten.schemas import Schema, all_schemas, parse_schema


@dataclass(frozen=True)
class RunTimeNumber:
    """A `Scalar` argument that the graph computes. It is promoted as a number, not as a tensor."""

    value: Value


Number: TypeAlias = bool | int | float
Term: TypeAlias = Value | Number | RunTimeNumber
Convert: TypeAlias = Callable[..., Replacement]

_NUMBER_TYPES = (ir.DataType.BOOL, ir.DataType.INT64, ir.DataType.DOUBLE)
_STRIDED = 0
# Arguments that choose storage, speed or gradients, and never change a result.
_NO_EFFECT = frozenset(
    """
    copy cudnn_enable cudnn_enabled device implicit memory_format momentum non_blocking output_size
    path pin_memory scale_grad_by_freq sparse sparse_grad
    """.split()
)


def aten(name: str, reference: Callable[..., Any], *aliases: str) -> Callable[[Convert], Rule]:
    """Make a rule of `convert(g, *arguments)`, for the operator and for its in-place form.

    A name is that of an operator in `tables/schemas.toml`, or a whole schema. A reference returns
    an array, a tuple of outputs, or a list for one output that is a sequence.
    """
    overloads: dict[str, list[Schema]] = {}
    for each in (name, *aliases):
        for schema in [parse_schema(each)] if "(" in each else all_schemas()[each]:
            # The exporter drops a last underscore, so it writes `__and__` as `__and_`.
            stem = f"aten::{schema.operator.removesuffix('_')}"
            for root in (stem, f"{stem}_"):
                overloads.setdefault(root, []).append(schema)
    word = name.partition("(")[0].partition(".")[0].strip("_")

    def make(convert: Convert) -> Rule:
        entry = _Entry(overloads, reference, convert)
        label, summary = f"aten-{word.replace('_', '-').lower()}", f"Recognise PyTorch's {word}."
        made = Rule(label, summary, Stage.RECOGNIZE, (*overloads,), entry.apply, entry.evaluate)
        return known_if_users(made, convert.__module__)

    return make


class _Entry:
    def __init__(
        self, overloads: dict[str, list[Schema]], reference: Callable[..., Any], convert: Convert
    ) -> None:
        self._overloads, self._reference, self._convert = overloads, reference, convert
        _, *parameters = inspect.signature(convert, eval_str=True).parameters.values()
        self._parameters = {
            each.name: each for each in parameters if each.kind != each.KEYWORD_ONLY
        }
        self._takes_count = any(each.name == "count" for each in parameters)

    def apply(self, g: Site, node: ir.Node) -> Replacement:
        inputs, keywords = list(node.inputs), dict[str, Any]()
        if QUANTIZED in node.attributes:
            *inputs, keywords["scale"], keywords["zero_point"] = inputs
        if self._takes_count and _is_unpacked(node):
            keywords["count"] = len(node.outputs)
        try:
            result = self._convert(g, *self._arguments(node, inputs, g), **keywords)
        except ValueError as error:
            raise Decline(f"{error}, which PyTorch refuses too") from error
        if isinstance(result, Value) and _is_in_place(node):
            result = g.cast(result, g.dtype(*operands(node, 1)))
        return result

    def evaluate(self, node: ir.Node, inputs: Sequence[Any]) -> Sequence[Any]:
        result = self._reference(*self._arguments(node, inputs, None))
        if isinstance(result, list) and _is_unpacked(node):
            if len(result) != len(node.outputs):
                raise ValueError(f"it makes {len(result)} pieces, expected {len(node.outputs)}")
            return result
        if isinstance(result, np.ndarray | np.generic) and _is_in_place(node):
            result = result.astype(inputs[0].dtype)
        return result if isinstance(result, tuple) else [result]

    def _arguments(self, node: ir.Node, inputs: Sequence[Any], g: Site | None) -> list[Any]:
        """What each parameter gets. Without a builder, they are for the reference."""
        schema, sources = bind(node, inputs, self._overloads[op_name(node)])
        arguments = {
            name: None if each.default is each.empty else each.default
            for name, each in self._parameters.items()
        }
        for position, (argument, source) in enumerate(zip(schema.arguments, sources, strict=True)):
            if source is None or argument.name in _NO_EFFECT:
                continue
            given = inputs[source] if isinstance(source, int) else source
            if argument.type == "Layout":
                if _contents(g, given) != _STRIDED:
                    raise Decline("its layout is not that of a dense tensor")
                continue
            parameter = self._parameter_for(schema, position)
            kinds = _alternatives(parameter.annotation)
            is_number = _is_python_number(
                node.inputs[source] if isinstance(source, int) else source
            )
            if Value not in kinds:
                given = _as_constant(_contents(g, given), kinds[0])
            elif float in kinds and (is_number or argument.type == "Scalar"):
                given = _as_number(g, given)
            elif g and not isinstance(given, Value):
                given = g.const(given)
            arguments[parameter.name] = given
        return list(arguments.values())

    def _parameter_for(self, schema: Schema, position: int) -> inspect.Parameter:
        names = [argument.name for argument in schema.arguments]
        if names[position] in self._parameters:
            return self._parameters[names[position]]
        parameters = list(self._parameters.values())
        if position >= len(parameters) or parameters[position].name in names:
            raise Decline(f"its argument {names[position]!r} is not supported")
        return parameters[position]


def _contents(g: Site | None, given: Any) -> Any:
    return g.known(given) if g and isinstance(given, Value) else np.asarray(given).tolist()


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    return typing.get_args(annotation) if is_union else (annotation,)


def _as_constant(given: Any, kind: Any) -> Any:
    if kind == list[int]:
        return list(map(int, np.ravel(given)))
    return given.decode() if isinstance(given, bytes) else kind(given)


def _as_number(g: Site | None, given: Any) -> Any:
    if g and isinstance(given, Value) and g.constant(given) is None:
        return RunTimeNumber(given)
    return _contents(g, given)


def _is_python_number(value: Value | Array | None) -> bool:
    """Exporters write one as an attribute, or a rank-0 Constant in the widest dtype of its kind."""
    if isinstance(value, np.ndarray):
        return value.ndim == 0
    node = made_by(value, "Constant")
    if node is None or RULE_KEY in node.metadata_props:
        return False
    tensor = ir.convenience.get_const_tensor(node.outputs[0])
    return tensor is not None and not len(tensor.shape) and tensor.dtype in _NUMBER_TYPES


def _is_unpacked(node: ir.Node) -> bool:
    return UNPACKED in node.attributes or len(node.outputs) > 1


def _is_in_place(node: ir.Node) -> bool:
    name = op_name(node).removeprefix("aten::")
    return name.startswith("__i") if name.startswith("__") else name.endswith("_")

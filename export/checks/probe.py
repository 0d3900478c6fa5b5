"""What a graph's size arithmetic gives when its dynamic axes take some size."""

import contextlib

import numpy as np
import onnx_ir as ir

from opwright.graph.facts import constant_of
from opwright.models.dtypes import Array
from opwright.models.graphs import op_name
from opwright.models.interpreter import evaluate_node

_ARITHMETIC = frozenset(
    [
        "Add",
        "Cast",
        "Ceil",
        "Concat",
        "ConstantOfShape",
        "Div",
        "Equal",
        "Expand",
        "Floor",
        "Gather",
        "Identity",
        "Max",
        "Min",
        "Mod",
        "Mul",
        "Neg",
        "Reshape",
        "Slice",
        "Squeeze",
        "Sub",
        "Tile",
        "Unsqueeze",
        "Where",
    ]
)
_LARGEST_RESULT = 4096
# A placeholder for an unknown size in a shape, so that the other sizes can still be read.
_UNKNOWN_SIZE = np.iinfo(np.int64).min + 7


class Unknown(Exception):
    """The answer depends on more than the sizes of the model's inputs."""


class Probe:
    """The model with every dynamic axis of its inputs at `size`."""

    def __init__(self, model: ir.Model, size: int) -> None:
        self._opsets = model.opset_imports
        dims = (dim for value in model.graph.inputs for dim in value.shape or ())
        self._sizes = {str(dim): size for dim in dims if not isinstance(dim, int)}
        self._results: dict[ir.Value, Array | None] = {}

    def length(self, value: ir.Value, axis: int) -> int:
        if value.shape is None or not -len(value.shape) <= axis < len(value.shape):
            raise Unknown
        dim = value.shape[axis]
        if isinstance(dim, int):
            return dim
        if str(dim) in self._sizes:
            return self._sizes[str(dim)]
        try:
            length = dim.evaluate(self._sizes)
        except (ValueError, TypeError, ZeroDivisionError) as error:
            raise Unknown from error
        if not isinstance(length, int):
            raise Unknown
        return length

    def numbers(self, value: ir.Value | None) -> list[int]:
        if value is None:
            raise Unknown
        numbers = self._evaluate(value).reshape(-1).tolist()
        if _UNKNOWN_SIZE in numbers:
            raise Unknown
        return numbers

    def _evaluate(self, value: ir.Value) -> Array:
        if value not in self._results:
            self._results[value] = None
            self._results[value] = self._compute(value)
        if (result := self._results[value]) is None:
            raise Unknown
        return result

    def _compute(self, value: ir.Value) -> Array:
        if (constant := constant_of(value)) is not None:
            return constant
        node, shape = value.producer(), value.shape
        if node is None or shape is None or len(shape) > 1:
            raise Unknown
        if op_name(node) == "Shape":
            return self._shape(node)
        if op_name(node) not in _ARITHMETIC or self._size(value) > _LARGEST_RESULT:
            raise Unknown
        inputs = [None if each is None else self._evaluate(each) for each in node.inputs]
        if node.op_type not in ("Gather", "Slice") and any(
            np.any(each == _UNKNOWN_SIZE) for each in inputs
        ):
            raise Unknown
        try:
            with np.errstate(all="raise"):
                return np.asarray(evaluate_node(node, inputs, self._opsets)[0])
        except Exception as error:  # the reference evaluator may raise anything
            raise Unknown from error

    def _size(self, value: ir.Value) -> int:
        return self.length(value, 0) if value.shape else 1

    def _shape(self, node: ir.Node) -> Array:
        source = node.inputs[0]
        if source is None or source.shape is None:
            raise Unknown
        sizes = np.full(len(source.shape), _UNKNOWN_SIZE, np.int64)
        for axis in range(len(sizes)):
            with contextlib.suppress(Unknown):
                sizes[axis] = self.length(source, axis)
        return sizes[node.attributes.get_int("start") : node.attributes.get_int("end")]

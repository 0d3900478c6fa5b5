"""Following dynamic sizes through the arithmetic that exporters wrap around them.

Each refinement runs after the library's rule for the op, and adds only what is certain.
"""

import math
from collections.abc import Callable, Set
from typing import Any

import onnx_ir as ir

from opwright.graph.inference import InferenceContext, constant_integers

Size = int | ir.SymbolicDim


class Symbols:
    def __init__(self, context: InferenceContext, input_axes: Set[str]) -> None:
        self._context, self._input_axes = context, input_axes
        self._joined: dict[frozenset[str], Size] = {}
        # An axis that was sliced to `[:n]` has size min(n, its own), and here maps to n.
        self._requested: dict[str | None, Size] = {}
        self._refinements: dict[str, Callable[[ir.Node], None]] = {
            "ConstantOfShape": self._constant_of_shape,
            "Div": self._quotient,
            "Reshape": self._inferred_size,
            "Slice": self._leading_slice,
            "Where": self._where,
        } | dict.fromkeys(("Add", "And", "Expand", "Mul", "Or", "Sub"), self._broadcast)

    def refine(self, node: ir.Node) -> None:
        for value in node.outputs:
            # A quotient that simplifies to a number comes out of the library as a symbol.
            if any(
                isinstance(dim, ir.SymbolicDim) and str(dim).isdecimal()
                for dim in value.shape or ()
            ):
                dims = [int(str(dim)) if str(dim).isdecimal() else dim for dim in value.shape or ()]
                value.shape = ir.Shape(dims)
        if refinement := self._refinements.get(node.op_type):
            refinement(node)

    def _sizes(self, value: ir.Value | None) -> list[Size] | None:
        """The elements of a short vector, if each is a number or a size that is never negative."""
        if value is None or value.shape is None or len(value.shape) > 1:
            return None
        sizes: list[Size] | None = self._context.get_symbolic_value(value)
        is_plain = all(isinstance(size, int) or self._is_size(size) for size in sizes or ())
        return sizes if is_plain else None

    def _is_size(self, symbol: ir.SymbolicDim) -> bool:
        # The library also makes up names for elements that it cannot follow, of either sign.
        text = symbol.value or "-"
        return "-" not in text and not self._context.is_generated_symbol(text)

    def _constant_of_shape(self, node: ir.Node) -> None:
        (result,), (sizes,) = node.outputs, node.inputs
        if result.shape is None and sizes is not None and sizes.shape is not None:
            known = self._context.get_symbolic_value(sizes)
            if known is not None or sizes.shape.is_static():
                shape = ir.Shape(known or [None] * sizes.shape.numpy()[0])
                result.shape = self._context.name_anonymous_dims_in_shape(shape)

    def _quotient(self, node: ir.Node) -> None:
        """Such as batch * tokens / batch, or an image's height in patches."""
        match [self._sizes(value) for value in node.inputs]:
            case [[ir.SymbolicDim() as dividend], [ir.SymbolicDim() as divisor]]:
                self._context.set_symbolic_value(node.outputs[0], [dividend // divisor])
            case [[ir.SymbolicDim() as dividend], [int(number)]] if number > 0:
                self._context.set_symbolic_value(node.outputs[0], [dividend // number])

    def _inferred_size(self, node: ir.Node) -> None:
        """The library leaves the size for a -1 as a quotient, even where the divisor cancels."""
        sizes, data, (result,) = self._sizes(node.inputs[1]), node.inputs[0], node.outputs
        if not sizes or -1 not in sizes or not data or data.shape is None or result.shape is None:
            return
        dims: list[Any] = list(result.shape)
        axis = sizes.index(-1)
        if "//" in str(dims.pop(axis)):
            quotient = math.prod(data.shape) / math.prod(dims)
            if isinstance(quotient, ir.SymbolicDim) and "/" not in (text := str(quotient)):
                dims.insert(axis, int(text) if text.isdecimal() else quotient)
                result.shape = ir.Shape(dims)

    def _leading_slice(self, node: ir.Node) -> None:
        if len(node.inputs) < 4:
            return
        data, (result,), ends = node.inputs[0], node.outputs, self._sizes(node.inputs[2])
        axes, steps = constant_integers(node, 3, "axes"), constant_integers(node, 4, "steps", [1])
        if data is None or data.shape is None or result.shape is None or not ends or not axes:
            return
        length, sliced = data.shape[axes[0]], result.shape[axes[0]]
        is_leading = constant_integers(node, 1, "starts") == [0] and steps == [1]
        if is_leading and isinstance(length, int) and length > 1 and not isinstance(sliced, int):
            self._requested[sliced.value] = ends[0]

    def _broadcast(self, node: ir.Node) -> None:
        """Where two different symbols meet, the library simply keeps the first."""
        (result,) = node.outputs
        shapes: list[Any] = [value and value.shape for value in node.inputs]
        if node.op_type == "Expand":
            shapes[1] = self._sizes(node.inputs[1])
        if result.shape is None or all(shape == result.shape for shape in shapes):
            return
        dims = list(result.shape)
        for axis in range(-len(dims), 0):
            if not isinstance(dim := dims[axis], ir.SymbolicDim):
                continue
            met = [shape[axis] for shape in shapes if shape and len(shape) >= -axis]
            names = {str(each) for each in met if isinstance(each, ir.SymbolicDim)}
            # min(n, length) broadcasts against n only if it is n.
            if (requested := self._requested.get(dim.value)) is not None and requested in met:
                dims[axis] = requested
            elif len(names & self._input_axes) > 1:  # either may be the one that is 1
                key = frozenset(names)
                dims[axis] = self._joined.setdefault(key, self._context.new_symbolic_dim())
        result.shape = ir.Shape(dims)

    def _where(self, node: ir.Node) -> None:
        """Also the way that torch writes `expand`: Where(Equal(sizes, -1), 1, sizes)."""
        self._broadcast(node)
        condition, ones, sizes = node.inputs
        test = condition.producer() if condition else None
        if test is None or test.op_type != "Equal" or test.inputs[0] is not sizes:
            return
        known, marks, replacements = map(self._sizes, (sizes, test.inputs[1], ones))
        if known and marks == [-1] * len(known) and replacements == [1] * len(known):
            self._context.set_symbolic_value(
                node.outputs[0], [1 if size == -1 else size for size in known]
            )

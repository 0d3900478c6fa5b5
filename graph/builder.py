"""Writing nodes. They stay outside the model until the driver accepts them."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
import onnx_ir as ir

from opwright.graph import schemas
from opwright.graph.copying import Copier
from opwright.graph.facts import LARGEST_CONSTANT, Facts, constant_of, shape_of
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.models.errors import InputError
from opwright.models.graphs import element_type, to_tensor
from opwright.ops.record import NUM_OUTPUTS, Op
from opwright.ops.shapes import END, Dim, Shape

Value: TypeAlias = ir.Value
# A value, an array, None for an absent input, or Python numbers. Numbers take the dtype of the
# inputs that the op ties them to, or else int64 or float32.
ValueLike: TypeAlias = Any

_STORED_AS = {"int": "INT", "ints": "INTS", "float": "FLOAT", "floats": "FLOATS", "str": "STRING"}


class Decline(Exception):
    """A rule or a decomposition cannot prove itself here. The message tells the user why."""


class NeedsOpset(Exception):
    """The nodes cannot be written at the model's opset; the driver raises it and tries again."""

    def __init__(self, opset: int) -> None:
        self.opset = opset


class _NodeMaker(Protocol):
    def __call__(self, *inputs: ValueLike, **attributes: Any) -> Value: ...


class Builder:
    """`g.Add(x, 1)` writes a standard node in its newest form, adapted to the model's opset."""

    def __init__(self, facts: Facts, name: str) -> None:
        self.facts = facts
        self.nodes: list[ir.Node] = []
        self._name = name

    # What is known of a value. `dtype`, `rank` and `known` decline if it is not known.

    @property
    def opset(self) -> int:
        return self.facts.opset

    def dtype(self, value: Value) -> DType:
        if (dtype := element_type(value)) is None:
            raise Decline(f"the dtype of {value.name!r} is unknown")
        return dtype

    def shape(self, value: Value) -> Shape:
        return shape_of(value)

    def rank(self, value: Value) -> int:
        if (shape := shape_of(value)) is None:
            raise Decline(f"the rank of {value.name!r} is unknown")
        return len(shape)

    def dim(self, value: Value, axis: int) -> Dim:
        shape = shape_of(value) or ()
        return shape[axis] if -len(shape) <= axis < len(shape) else None

    def constant(self, value: Value | None, largest: int = LARGEST_CONSTANT) -> Array | None:
        """The contents of a value that never changes and has at most `largest` elements."""
        return constant_of(value, largest)

    def known(self, value: Value) -> Any:
        """A constant as Python numbers."""
        if (array := constant_of(value)) is None:
            raise Decline(f"{value.name!r} is not a constant")
        return array.tolist()

    # Nodes.

    def __getattr__(self, op_type: str) -> _NodeMaker:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.multi(op_type, 1, *inputs, **attributes)[0]

    def multi(
        self, op_type: str, count: int, /, *inputs: ValueLike, **attributes: Any
    ) -> list[Value]:
        """A standard node with `count` outputs."""
        since, former_names = schemas.FORMER_ATTRIBUTES.get(op_type, (0, ()))
        if self.opset < since:
            extras = [self._as_attribute(given, since) for given in inputs[1:]]
            if op_type == "Slice" and len(extras) == 4 and set(extras[3]) == {1}:
                extras.pop()
            self.require_opset(since if len(extras) > len(former_names) else 0)
            inputs, attributes = (
                inputs[:1],
                attributes | dict(zip(former_names, extras, strict=False)),
            )
        attributes = {name: value for name, value in attributes.items() if value is not None}
        if (opset := schemas.first_opset(op_type, attributes, self.opset)) is None:
            raise Decline(f"ONNX has no {op_type} with the attributes {list(attributes)}")
        self.require_opset(opset)
        values = self._as_values(op_type, inputs)
        results = self.emit(
            "", op_type, values, ir.convenience.convert_attributes(attributes), count
        )
        if count == 1 and op_type != "Constant" and (folded := constant_of(results[0])) is not None:
            return [self.const(folded)]
        return results

    def call(self, op: Op, /, *inputs: ValueLike, **attributes: Any) -> Any:
        """A node of one of our ops. Like the op's reference, it gives one value or a list."""
        count = attributes.pop(NUM_OUTPUTS, len(op.outputs))
        try:
            binding = op.bind(
                [element_type(each) if isinstance(each, Value) else None for each in inputs]
            )
        except ValueError as error:
            raise Decline(f"{op.name} does not apply: {error}") from error
        values = [
            self._as_value(
                given, binding.get(each.type) if isinstance(each.type, str) else each.type
            )
            for each, given in zip(op.inputs, inputs, strict=False)
        ]
        stored = [
            ir.convenience.convert_attribute(
                each.name, value, ir.AttributeType[_STORED_AS[each.kind]]
            )
            for each in op.attributes
            if (value := attributes.get(each.name, each.default)) != each.default
        ]
        try:
            results = self.emit(op.domain, op.name, values, stored, count)
        except InputError as error:
            raise Decline(str(error.__cause__)) from error
        return results if op.is_variadic or count > 1 else results[0]

    def emit(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Value | None],
        attributes: Sequence[ir.Attr],
        count: int,
    ) -> list[Value]:
        """A node exactly as it is given."""
        inputs = list(inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        name = self.facts.fresh_name(f"{self._name}#{op_type}")
        outputs = [ir.Value(name=f"{name}:{index}") for index in range(count)]
        self.nodes.append(ir.Node(domain, op_type, inputs, attributes, outputs=outputs, name=name))
        self.facts.infer(self.nodes[-1])
        self.facts.unnamed.update(outputs)
        return outputs

    def const(self, data: Any, dtype: DType | None = None) -> Value:
        array = np.asarray(data, dtype)
        if (
            dtype is None
            and not isinstance(data, np.ndarray | np.generic)
            and array.dtype.kind == "f"
        ):
            array = array.astype(np.float32 if array.size else np.int64)
        return self.emit("", "Constant", [], [ir.AttrTensor("value", to_tensor(array))], 1)[0]

    def require_opset(self, opset: int) -> None:
        if self.opset < opset:
            raise NeedsOpset(opset)

    # Idioms.

    def cast(self, value: Value, dtype: DType) -> Value:
        if element_type(value) == dtype:
            return value
        return self.Cast(value, to=int(ir.DataType.from_numpy(dtype)))

    def size(self, value: Value, axis: int) -> Value:
        """The size of an axis, as a vector of one element."""
        if isinstance(size := self.dim(value, axis), int):
            return self.const([size])
        return self.Slice(self.Shape(value), [axis], [axis + 1 or END], [0])

    def vector(self, value: Value) -> Value:
        """One integer, or several, as a vector of int64."""
        value = self.cast(value, dtypes.INT64)
        return value if len(shape_of(value) or ()) == 1 else self.Reshape(value, [-1])

    def scalar(self, value: Value) -> Value:
        """A value of one element, with rank 0."""
        return value if shape_of(value) == () else self.Reshape(value, np.zeros(0, np.int64))

    def with_rank(self, value: Value, least: int) -> Value:
        """With leading axes of size 1, if it has fewer than `least`."""
        missing = list(range(least - self.rank(value)))
        return self.Unsqueeze(value, missing) if missing else value

    def reshape(self, value: Value, shape: ValueLike) -> Value:
        """Reshape, with a size of 0 meaning 0 in the opsets that can say so."""
        known = constant_of(shape) if isinstance(shape, Value) else np.asarray(shape)
        may_be_empty = known is None or not known.all()
        return self.Reshape(
            value, shape, allowzero=1 if may_be_empty and self.opset >= 14 else None
        )

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        return self.Concat(*(self.Unsqueeze(value, [axis]) for value in values), axis=axis)

    def split(self, value: Value, sizes: ValueLike, axis: int, count: int) -> list[Value]:
        """`count` pieces of these sizes, which add up to the axis."""
        if self.opset >= 13 or not isinstance(sizes, Value) or constant_of(sizes) is not None:
            return self.multi("Split", count, value, sizes, axis=axis)
        pieces, start = [], self.const([0])
        for index in range(count):
            stop = self.Add(start, self.Gather(sizes, [index]))
            pieces.append(self.Slice(value, start, stop, [axis]))
            start = stop
        return pieces

    def require(self, condition: Value, value: Value, message: str) -> Value:
        """Pass `value` through a node that fails the run unless `condition` holds.

        The node is named `message`, so that the runtime's error shows it.

        `condition` has one element. `value` is copied, so prefer a small one.
        """
        if (known := constant_of(condition)) is not None:
            if not known.all():
                raise Decline(message)
            return value
        index = self.cast(self.Not(self.scalar(condition)), dtypes.INT64)
        checked = self.Gather(self.Unsqueeze(value, [0]), index)
        self.nodes[-1].name = self.facts.fresh_name(message)
        return checked

    def inline(
        self,
        body: ir.Graph,
        arguments: Sequence[Value | None],
        attributes: Mapping[str, ir.Attr] | None = None,
    ) -> list[Value]:
        """Copy the nodes of a subgraph or of a function's body here, and return its outputs."""
        padded = [*arguments, *[None] * len(body.inputs)]
        copier = Copier(self.facts, dict(zip(body.inputs, padded, strict=False)), attributes or {})

        def add(node: ir.Node) -> None:
            self.nodes.append(node)
            self.facts.infer(node)
            self.facts.unnamed.update(node.outputs)

        return copier.copy_nodes(body, add)

    def _as_attribute(self, given: ValueLike, since: int) -> Any:
        if not isinstance(given, Value):
            return None if given is None else np.asarray(given).tolist()
        if (known := constant_of(given)) is None:
            raise NeedsOpset(since)
        return known.tolist()

    def _as_values(self, op_type: str, inputs: Sequence[ValueLike]) -> list[Value | None]:
        schema = schemas.find(op_type, self.opset)
        assert schema is not None
        pairs = list(zip(schemas.input_type_names(schema, len(inputs)), inputs, strict=True))
        tied = {name: element_type(given) for name, given in pairs if isinstance(given, Value)}
        return [self._as_value(given, tied.get(name)) for name, given in pairs]

    def _as_value(self, given: ValueLike, dtype: DType | None) -> Value | None:
        if given is None or isinstance(given, Value):
            return given
        return self.const(given, None if isinstance(given, np.ndarray | np.generic) else dtype)

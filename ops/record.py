"""The record that defines an op. Registration, rewriting, checks and docs all derive from it."""

import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.ops.shapes import Shape, Spec, require

DOMAIN = "opwright"
DOMAIN_VERSION = 1
# A keyword of this name receives the node's output count, and makes the last output variadic.
NUM_OUTPUTS = "num_outputs"

AttributeKind: TypeAlias = Literal["int", "float", "str", "ints", "floats"]
# NumPy's kinds of element, and the rank.
_ATTRIBUTE_LAYOUTS = {
    "int": ("biu", 0),
    "float": ("f", 0),
    "str": ("U", 0),
    "ints": ("biu", 1),
    "floats": ("f", 1),
}
# A dtype for each of an op's type variables.
Binding: TypeAlias = Mapping[str, DType]


@dataclass(frozen=True)
class Scalar:
    """Marks the type of an input that must have rank 0. Kernels receive it as a number."""

    type: Any


@dataclass(frozen=True)
class Operand:
    name: str
    type: str | DType
    """A type variable or a fixed dtype."""
    optional: bool = False
    is_scalar: bool = False

    @property
    def rank_complaint(self) -> str:
        return f"{self.name} must be a scalar, but its rank is {{}}"

    def dtype(self, binding: Binding) -> DType:
        return binding[self.type] if isinstance(self.type, str) else self.type


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: AttributeKind
    default: Any = None
    """None for an attribute that every node must give."""
    choices: tuple[str, ...] = ()
    """The only values that a string may have, if it is limited."""


class Sample:
    """One call of an op. With `raises`, a call that must fail with that text in its message."""

    def __init__(self, *inputs: Any, raises: str | None = None, **attributes: Any) -> None:
        self.inputs = [None if data is None else np.asarray(data) for data in inputs]
        self.raises = raises
        self.attributes = attributes

    def __repr__(self) -> str:
        inputs = [
            "None" if data is None else f"{dtypes.name_of(data.dtype)}{list(data.shape)}"
            for data in self.inputs
        ]
        attributes = [f"{name}={value!r}" for name, value in self.attributes.items()]
        return f"({', '.join(inputs + attributes)})"


@dataclass(frozen=True, eq=False)
class Op:
    """Make one with `define_op`, which documents the fields and checks them."""

    name: str
    domain: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    attributes: tuple[Attribute, ...]
    types: Mapping[str, tuple[DType, ...]]
    is_variadic: bool
    reference: Callable[..., Any]
    shapes: Callable[..., Sequence[Shape]] | None
    decompose: Callable[..., Any] | None
    cpu: Callable[..., None] | str | None
    cuda: Callable[..., None] | str | None
    samples: Callable[..., Iterable[Sample]] | None
    moves_bits: bool
    in_place: bool
    row_inputs: Sequence[str] | Callable[..., Sequence[str]]
    rounds_to_16_bits: bool

    @property
    def qualified_name(self) -> str:
        """The name by which rules and reports know the op."""
        return f"{self.domain}::{self.name}"

    @property
    def doc(self) -> str:
        return self.reference.__doc__ or ""

    def bindings(self) -> Iterator[Binding]:
        for choice in itertools.product(*self.types.values()):
            yield dict(zip(self.types, choice, strict=True))

    def bind(self, input_types: Sequence[DType | None]) -> Binding:
        """The type variables that these input dtypes settle. None is an absent or unknown one."""
        binding: dict[str, DType] = {}
        for operand, dtype in zip(self.inputs, input_types, strict=False):
            if dtype is None:
                continue
            if not isinstance(operand.type, str):
                allowed: Sequence[DType] = [operand.type]
            elif operand.type in binding:
                allowed = [binding[operand.type]]
            else:
                allowed, binding[operand.type] = self.types[operand.type], dtype
            if dtype not in allowed:
                expected = " or ".join(map(dtypes.name_of, allowed))
                raise ValueError(f"{operand.name} must be {expected}, not {dtypes.name_of(dtype)}")
        return binding

    def runs_in_session(self, binding: Binding) -> bool:
        """Strings cannot be shared with onnxruntime, so they always take the decomposition."""
        return not any(
            operand.dtype(binding).hasobject for operand in (*self.inputs, *self.outputs)
        )

    def check_attributes(self, given: Mapping[str, Any]) -> None:
        """An attribute that the op would ignore or misread could change what the node means."""
        kinds = {attribute.name: attribute.kind for attribute in self.attributes}
        for name, value in given.items():
            if name not in kinds:
                raise ValueError(f"it has no attribute {name}")
            element, rank = _ATTRIBUTE_LAYOUTS[kinds[name]]
            array = np.asarray(value)
            if array.ndim != rank or (array.size and array.dtype.kind not in element):
                raise ValueError(f"the attribute {name} must be {kinds[name]}")

    def keywords(self, given: Mapping[str, Any], output_count: int) -> dict[str, Any]:
        """The keyword arguments of the op's functions, for a node with these attributes."""
        known = {attribute.name: attribute.default for attribute in self.attributes}
        keywords = {name: given.get(name, default) for name, default in known.items()}
        if missing := [name for name, value in keywords.items() if value is None]:
            raise ValueError(f"the attribute {missing[0]} is required")
        for each in self.attributes:
            if each.choices and keywords[each.name] not in each.choices:
                raise ValueError(f"the attribute {each.name} must be {' or '.join(each.choices)}")
        return keywords | ({NUM_OUTPUTS: output_count} if self.is_variadic else {})

    def kernel_attributes(self, keywords: Mapping[str, Any]) -> list[tuple[AttributeKind, Any]]:
        """The kind and the value of each, in order. A choice is passed as its position."""
        passed: list[tuple[AttributeKind, Any]] = [
            ("int", each.choices.index(keywords[each.name]))
            if each.choices
            else (each.kind, keywords[each.name])
            for each in self.attributes
        ]
        return [*passed, ("int", keywords[NUM_OUTPUTS])] if self.is_variadic else passed

    def padded(self, inputs: Sequence[Any]) -> list[Any]:
        """One entry for each input, with None for the optional ones that were left off."""
        padded = [*inputs, *[None] * (len(self.inputs) - len(inputs))]
        if len(padded) > len(self.inputs):
            raise ValueError(f"there are {len(inputs)} inputs, expected {len(self.inputs)}")
        for operand, given in zip(self.inputs, padded, strict=True):
            if given is None and not operand.optional:
                raise ValueError(f"the input {operand.name} is required")
        return padded

    def output_types(self, binding: Binding, count: int) -> list[DType]:
        last = len(self.outputs) - 1
        return [self.outputs[min(index, last)].dtype(binding) for index in range(count)]

    def output_shapes(
        self, inputs: Sequence[Spec | None], keywords: Mapping[str, Any]
    ) -> Sequence[Shape]:
        """What is known before the op runs: nothing, unless every input's rank is known."""
        if self.shapes is None or any(spec is not None and spec.shape is None for spec in inputs):
            return [None] * keywords.get(NUM_OUTPUTS, len(self.outputs))
        shapes = self.shapes(*self.padded(inputs), **keywords)
        if not shapes or not all(isinstance(each, tuple | list | None) for each in shapes):
            raise ValueError("`shapes` must return a list with a shape for each output")
        return shapes

    def row_positions(self, inputs: Sequence[Spec | None], keywords: Mapping[str, Any]) -> set[int]:
        """The positions of the inputs whose rows a node treats independently of one another."""
        given = self.row_inputs
        names = given(*self.padded(inputs), **keywords) if callable(given) else given
        return {index for index, operand in enumerate(self.inputs) if operand.name in names}

    def evaluate(self, inputs: Sequence[Array | None], keywords: Mapping[str, Any]) -> list[Array]:
        """Run the NumPy reference."""
        inputs = self.padded(inputs)
        for operand, data in zip(self.inputs, inputs, strict=True):
            if operand.is_scalar and data is not None:
                require(data.ndim == 0, operand.rank_complaint, data.ndim)
        result = self.reference(*inputs, **keywords)
        if result is None:
            raise ValueError("the reference gives None")
        return [np.asarray(item) for item in self.as_outputs(result)]

    def as_outputs(self, result: Any) -> list[Any]:
        """A function of an op with a single output returns it bare."""
        if self.is_variadic or len(self.outputs) > 1:
            return list(result)
        if isinstance(result, tuple):
            raise ValueError("its function gives a tuple, but the op has one output")
        return [result]

    def cpu_kernel(self) -> Callable[..., None] | None:
        return _imported(self.cpu)

    def cuda_kernel(self) -> Callable[..., None] | None:
        return _imported(self.cuda)


def _imported(given: Callable[..., None] | str | None) -> Callable[..., None] | None:
    if not isinstance(given, str):
        return given
    module, _, name = given.partition(":")
    kernel: Callable[..., None] = getattr(importlib.import_module(module), name)
    return kernel

"""What a runtime has for one op, and whether a node fits it."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir
from onnx.defs import OpSchema

from opwright.graph import schemas
from opwright.graph.constants import is_constant
from opwright.graph.facts import Facts, shape_of

# The type of each input and output, with the schema's variable for it: (("T", "float32"), ...).
Signature: TypeAlias = tuple[tuple[str, str], ...]

EVERY_OPSET = range(1, 1000)
_SIGNATURES: dict[tuple[object, ...], Signature] = {}
_CLEARER_NAMES = {"float": "float32", "double": "float64"}


@functools.cache
def type_name(text: str) -> str:
    """A schema's "seq(tensor(float))" as tables and messages spell it: "seq(float32)"."""
    return re.sub(r"tensor\((\w+)\)", lambda found: _CLEARER_NAMES.get(found[1], found[1]), text)


@functools.cache
def schemas_of(op_type: str, domain: str = "") -> list[OpSchema]:
    """Every version of an op, oldest first."""
    found = (schemas.find(op_type, opset, domain) for opset in range(1, schemas.NEWEST_OPSET + 1))
    return list({each.since_version: each for each in found if each is not None}.values())


def signature_of(schema: OpSchema, node: ir.Node) -> Signature:
    key = (
        schema,
        len(node.inputs),
        *(schemas.type_text(each.type if each else None) for each in (*node.inputs, *node.outputs)),
    )
    if key not in _SIGNATURES:
        typed = schemas.typed_values(schema, node)
        names = {(name, type_name(schemas.type_text(each.type))): None for name, each in typed}
        _SIGNATURES[key] = tuple(names)
    return _SIGNATURES[key]


@functools.cache
def data_variables(schema: OpSchema) -> frozenset[str]:
    """The type variables of an op's data, as opposed to those of its indices and conditions."""
    first = [each.type_str for each in schema.inputs[:1]]
    return frozenset(
        each.type_param_str
        for each in schema.type_constraints
        if "tensor(float)" in each.allowed_type_strs
        or (each.type_param_str in first and len(each.allowed_type_strs) > 1)
    )


@dataclass(frozen=True)
class Kernel:
    """What a field does not mention is not limited."""

    opsets: range = EVERY_OPSET
    data_types: frozenset[str] | None = None
    types: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """By type variable."""
    attributes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values that each may have."""
    refused_attributes: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """The values that each may not have."""
    constant_inputs: frozenset[str] = frozenset()
    ranks: range | None = None
    """Of the first input."""
    is_symmetric: bool = False
    """Whether every zero point must be absent, or a constant of zeros."""
    inputs: range | None = None
    """How many a node may have, absent ones included."""
    outputs: range | None = None

    def takes(self, schema: OpSchema, variable: str, name: str) -> bool:
        if variable in self.types:
            return name in self.types[variable]
        is_limited = self.data_types is not None and variable in data_variables(schema)
        return not is_limited or name in (self.data_types or ())

    def takes_all(self, schema: OpSchema, signature: Signature) -> bool:
        return all(self.takes(schema, *pair) for pair in signature)

    def unmet_limit(self, schema: OpSchema | None, node: ir.Node, facts: Facts) -> str | None:
        """What it cannot do for this node, apart from types and opsets."""
        for name in (*self.attributes, *self.refused_attributes):
            value = attribute_or_default(schema, node, name)
            is_allowed = value is None or value in self.attributes.get(name, [value])
            if not is_allowed or value in self.refused_attributes.get(name, ()):
                return f"with {name}={value!r}"
        for formal, given in zip(schema.inputs if schema else (), node.inputs, strict=False):
            if formal.name in self.constant_inputs and not is_constant(given, facts):
                return f"unless {formal.name!r} is a constant"
            if self.is_symmetric and formal.name.endswith("zero_point") and not _is_zero(given):
                return "unless its zero point is 0"
        shape = shape_of(node.inputs[0]) if node.inputs and node.inputs[0] is not None else None
        if self.ranks is not None and shape is not None and len(shape) not in self.ranks:
            return f"at rank {len(shape)}"
        for counts, values, side in (
            (self.inputs, node.inputs, "in"),
            (self.outputs, node.outputs, "out"),
        ):
            if counts is not None and len(values) not in counts:
                return f"with {len(values)} {side}puts"
        return None


def _is_zero(value: ir.Value | None) -> bool:
    return value is None or (value.const_value is not None and not value.const_value.numpy().any())


def attribute_or_default(schema: OpSchema | None, node: ir.Node, name: str) -> Any:
    attribute = node.attributes.get(name)
    if attribute is None and schema is not None and name in schema.attributes:
        default = schema.attributes[name].default_value
        attribute = ir.serde.deserialize_attribute(default) if default.type else None
    value = None if attribute is None else attribute.value
    return list(value) if isinstance(value, tuple) else value


def missing_kernel(
    kernels: Sequence[Kernel], schema: OpSchema | None, opset: int, signature: Signature
) -> str | None:
    """How no kernel fits, as the end of a sentence that starts "... has no kernel"."""
    current = [kernel for kernel in kernels if opset in kernel.opsets]
    if not current:
        return f"for it at opset {opset}" if kernels else "for it"
    if schema is None or any(kernel.takes_all(schema, signature) for kernel in current):
        return None
    unmet = [pair for pair in signature if not any(each.takes(schema, *pair) for each in current)]
    return f"for {' with '.join(dict.fromkeys(name for _, name in unmet[:1] or signature))}"


def data_type_of(node: ir.Node, facts: Facts) -> str:
    """The type that a person would say the node works on."""
    schema = schemas.find(node.op_type, facts.model.opset_imports.get(node.domain, 1), node.domain)
    if schema is None:
        typed = [each for each in (*node.inputs, *node.outputs) if each and each.dtype]
        return type_name(schemas.type_text(typed[0].type)) if typed else ""
    signature = signature_of(schema, node)
    data = [name for variable, name in signature if variable in data_variables(schema)]
    return ", ".join(dict.fromkeys(data or [name for _, name in signature[:1]]))

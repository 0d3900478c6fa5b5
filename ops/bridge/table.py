"""Ops described as data, for shim.c. Each record here mirrors a struct there, field by field."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import ONNX_CODES, name_of
from opwright.ops.bridge.words import Symbol
from opwright.ops.record import Attribute, AttributeKind, Binding, Op

# The shim's pointer to a list of `DomainRecord`.
VARIABLE = "opwright_table"

_KINDS: list[AttributeKind] = ["int", "float", "str", "ints", "floats"]
# onnxruntime's numbers for these.
_REQUIRED, _OPTIONAL, _VARIADIC = range(3)
_DEFAULT_MEMORY, _CPU_INPUT = 0, -2


class OperandRecord(NamedTuple):
    type: int
    characteristic: int
    memory: int = _DEFAULT_MEMORY


class AttributeRecord(NamedTuple):
    name: str
    kind: int
    default_count: int
    default_value: bytes
    choices: list[str]
    if_absent: str | None
    if_mistyped: str
    if_not_a_choice: str


class KernelRecord(NamedTuple):
    present_inputs: str
    """A 1 or a 0 for each input."""
    strings: list[str]
    by_instruction_set: list[Symbol]


class SignatureRecord(NamedTuple):
    """One choice of dtypes. Its kernels are listed, or else a function provides them."""

    inputs: list[OperandRecord]
    outputs: list[OperandRecord]
    kernels: list[KernelRecord]
    provide_kernel: int | None
    if_no_kernel: str


class OpRecord(NamedTuple):
    names: list[str]
    provider: str
    attributes: list[AttributeRecord]
    signatures: list[SignatureRecord]
    is_variadic: bool
    in_place: bool
    infer_shapes: int | None
    if_on_cuda: str | None


class DomainRecord(NamedTuple):
    name: str
    mark: str
    """A key that registering leaves in the session's options."""
    if_marked: str
    ops: list[OpRecord | int]


def describe_domain(name: str, ops: Iterable[OpRecord | int]) -> DomainRecord:
    if_marked = (
        f"these session options already have kernels for the domain {name!r}; "
        "use new options, or build one library for all of the models"
    )
    return DomainRecord(name, f"opwright.kernels.{name}"[:128], if_marked, list(ops))


def describe_op(
    op: Op,
    names: Sequence[str],
    provider: str,
    signature: Callable[[Binding], SignatureRecord],
    infer_shapes: int | None = None,
    if_on_cuda: str | None = None,
) -> OpRecord:
    # Every dtype is described, because onnxruntime calls a model with any other one invalid.
    signatures = [signature(binding) for binding in op.bindings() if op.runs_in_session(binding)]
    attributes = [_describe_attribute(op, each) for each in op.attributes]
    traits = op.is_variadic, op.in_place
    return OpRecord(
        list(names), provider, attributes, signatures, *traits, infer_shapes, if_on_cuda
    )


def refusal_on_cuda(op: Op, remedy: str) -> str | None:
    """For a CPU kernel that would take a node away from the GPU."""
    if op.cuda is None and op.decompose is None:
        return None
    return f"{op.name} would run on the CPU although this session uses CUDA; {remedy}"


def describe_signature(
    op: Op,
    binding: Binding,
    kernels: Sequence[KernelRecord] = (),
    provide_kernel: int | None = None,
    host_inputs: Collection[str] = (),
) -> SignatureRecord:
    inputs = [
        OperandRecord(
            ONNX_CODES[each.dtype(binding)],
            _OPTIONAL if each.optional else _REQUIRED,
            _CPU_INPUT if each.name in host_inputs else _DEFAULT_MEMORY,
        )
        for each in op.inputs
    ]
    outputs = [OperandRecord(ONNX_CODES[each.dtype(binding)], _REQUIRED) for each in op.outputs]
    if op.is_variadic:
        outputs[-1] = outputs[-1]._replace(characteristic=_VARIADIC)
    types = f" for {' and '.join(map(name_of, binding.values()))}" if binding else ""
    if_no_kernel = (
        f"{op.name}: this library has no kernel{types} with this node's inputs and attributes; "
        "run `opwright build` again, with this model among the others"
    )
    return SignatureRecord(inputs, outputs, list(kernels), provide_kernel, if_no_kernel)


def element_type(kind: AttributeKind) -> np.dtype[Any]:
    """How a node's state holds an attribute."""
    return np.dtype("u1" if kind == "str" else "f8" if "float" in kind else "i8")


def _describe_attribute(op: Op, attribute: Attribute) -> AttributeRecord:
    default = [] if attribute.default is None else attribute.default
    elements = list(default.encode()) if isinstance(default, str) else default
    value = np.array(elements, element_type(attribute.kind))
    subject = f"{op.name}: the attribute {attribute.name}"
    return AttributeRecord(
        attribute.name,
        _KINDS.index(attribute.kind),
        value.size,
        value.tobytes(),
        list(attribute.choices),
        if_absent=f"{subject} is required" if attribute.default is None else None,
        if_mistyped=f"{subject} must be {attribute.kind}",
        if_not_a_choice=f"{subject} must be {' or '.join(attribute.choices)}",
    )

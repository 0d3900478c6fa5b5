"""Defining an op, and explaining at once what is wrong with a definition."""

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.models.errors import DefinitionError
from opwright.ops import catalog
from opwright.ops.body_names import without_number
from opwright.ops.record import (
    DOMAIN,
    NUM_OUTPUTS,
    Attribute,
    AttributeKind,
    Op,
    Operand,
    Sample,
    Scalar,
)
from opwright.ops.shapes import Shape

_SCALAR_KINDS: dict[Any, AttributeKind] = {int: "int", bool: "int", float: "float", str: "str"}
_LIST_KINDS: dict[Any, AttributeKind] = {int: "ints", float: "floats"}


def define_op(
    name: str,
    *,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    reference: Callable[..., Any],
    types: Mapping[str, Iterable[Any]] | None = None,
    domain: str = DOMAIN,
    shapes: Callable[..., Sequence[Shape]] | None = None,
    decompose: Callable[..., Any] | None = None,
    cpu: Callable[..., None] | str | None = None,
    cuda: Callable[..., None] | str | None = None,
    samples: Callable[..., Iterable[Sample]] | None = None,
    moves_bits: bool = False,
    in_place: bool = False,
    row_inputs: Sequence[str] | Callable[..., Sequence[str]] = (),
    rounds_to_16_bits: bool = False,
) -> Op:
    """Define an op, and make it known to rewrites and to sessions opened from now on.

    Args:
        name: The node's op type.
        inputs: The dtype or the type variable of each input, by name; `Scalar(type)` for rank 0.
        outputs: The same for each output.
        reference: `reference(*inputs, **attributes)` in NumPy, which is what the op means. Inputs
            that default to None are optional. Keyword-only parameters are the attributes, typed by
            their annotations; one named `num_outputs` makes the last output variadic.
        types: The dtypes that each type variable may take.
        domain: The node's domain.
        shapes: `shapes(*specs, **attributes)` lists the shapes of the outputs.
        decompose: `decompose(builder, *inputs, **attributes)` writes the op in standard ONNX.
        cpu: `kernel(ctx, *inputs, *attributes)`, or "module:function" to import it when it is
            first needed. Without one, sessions run the reference.
        cuda: The same for a GPU: a Python function that launches Triton kernels through `ctx`.
            Without one, a CUDA session runs its stored decomposition; an op that has no
            decomposition runs on the CPU.
        samples: `samples(random, *dtypes)` yields the `Sample`s for `check_op`, given a NumPy
            generator and a dtype for each type variable.
        moves_bits: The kernel only copies values of a variable type, so it can be given them as
            unsigned integers, and one compilation serves every dtype of that width.
        in_place: The kernel is right even when the first output is the first input's buffer.
        row_inputs: For an op that treats each row (a vector along the last axis) alone: the names
            of the inputs that hold rows. A row of each output then depends only on the same row of
            these, and on the whole of the other inputs, so the rows of a padded batch can be
            skipped. It may also be a function, `row_inputs(*specs, **attributes)`.
        rounds_to_16_bits: The kernel, but not the decomposition, rounds float32 operands to 16
            bits. Its results are held to the bound of `--precision 16`.
    """
    try:
        for role, given in (("inputs", inputs), ("outputs", outputs), ("types", types or {})):
            if not isinstance(given, Mapping):
                raise ValueError(f"`{role}` must be a dict, with an entry for each name")
        variables = {key: _allowed(key, allowed) for key, allowed in (types or {}).items()}
        parameters = list(inspect.signature(reference).parameters.values())
        op = Op(
            name=name,
            domain=domain,
            inputs=_inputs(inputs, parameters, variables),
            outputs=tuple(Operand(key, _type(kind, variables)) for key, kind in outputs.items()),
            attributes=_attributes(reference, parameters),
            types=variables,
            is_variadic=any(parameter.name == NUM_OUTPUTS for parameter in parameters),
            reference=reference,
            shapes=shapes,
            decompose=decompose,
            cpu=cpu,
            cuda=cuda,
            samples=samples,
            moves_bits=moves_bits,
            in_place=in_place,
            row_inputs=row_inputs,
            rounds_to_16_bits=rounds_to_16_bits,
        )
        _check(op)
        catalog.add(op)
    except (NameError, TypeError, ValueError) as error:
        raise DefinitionError(f"cannot define {name}: {error}") from None
    return op


def _allowed(variable: str, given: Any) -> tuple[DType, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ValueError(f"the type variable {variable} needs a list of dtypes")
    return tuple(dict.fromkeys(map(_dtype, given)))


def _dtype(given: Any) -> DType:
    if given is None:  # which NumPy reads as float64
        raise ValueError("None is not a dtype")
    dtype: DType = dtypes.STRING if given in (str, "string") else np.dtype(given)
    if dtype not in dtypes.ONNX_CODES:
        raise ValueError(f"{dtype} is not a dtype that ops can take")
    return dtype


def _type(given: Any, variables: Mapping[str, Any]) -> str | DType:
    if isinstance(given, str) and given in variables:
        return given
    if isinstance(given, str) and len(given) <= 2:  # NumPy would read "I" or "f4" as a dtype
        raise ValueError(f"the type variable {given!r} is missing from `types`")
    return _dtype(given)


def _inputs(
    inputs: Mapping[str, Any], parameters: Sequence[inspect.Parameter], variables: Mapping[str, Any]
) -> tuple[Operand, ...]:
    positional = [parameter for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
    if any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in positional):
        raise ValueError("the reference must name each parameter, without *args or **kwargs")
    if [parameter.name for parameter in positional] != list(inputs):
        raise ValueError(
            f"the inputs are ({', '.join(inputs)}), but the reference takes "
            f"({', '.join(parameter.name for parameter in positional)}); attributes go after a `*`"
        )
    operands = []
    for parameter, given in zip(positional, inputs.values(), strict=True):
        is_scalar = isinstance(given, Scalar)
        kind = _type(given.type if is_scalar else given, variables)
        operands.append(Operand(parameter.name, kind, parameter.default is None, is_scalar))
    return tuple(operands)


def _attributes(
    reference: Callable[..., Any], parameters: Sequence[inspect.Parameter]
) -> tuple[Attribute, ...]:
    attributes = []
    for parameter in parameters:
        if parameter.kind != parameter.KEYWORD_ONLY or parameter.name == NUM_OUTPUTS:
            continue
        if parameter.default is None:
            raise ValueError(
                f"the attribute {parameter.name} cannot default to None; give it a default of its "
                "own type, or none to make it required"
            )
        default = None if parameter.default is parameter.empty else parameter.default
        annotation = _resolved(reference, parameter.annotation)
        choices = typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()
        is_choice = set(map(type, choices)) == {str}
        kind = "str" if is_choice else _attribute_kind(annotation, default)
        if kind is None:
            raise ValueError(
                f"annotate the attribute {parameter.name} as int, float, str, list[int], "
                "list[float] or a Literal of strings"
            )
        attributes.append(Attribute(parameter.name, kind, default, choices))
    return tuple(attributes)


def _resolved(reference: Callable[..., Any], annotation: Any) -> Any:
    if not isinstance(annotation, str):
        return annotation
    # Only this one, because the others may name types that only a type checker imports.
    holder = SimpleNamespace(__annotations__={"attribute": annotation})
    scope = getattr(inspect.unwrap(reference), "__globals__", {})
    return typing.get_type_hints(holder, scope)["attribute"]


def _attribute_kind(annotation: Any, default: Any) -> AttributeKind | None:
    if annotation is inspect.Parameter.empty:
        if isinstance(default, list | tuple):
            return _LIST_KINDS.get(type(sum(default))) if default else None
        return _SCALAR_KINDS.get(type(default))
    if typing.get_origin(annotation) in (list, tuple, Sequence):
        return _LIST_KINDS.get(typing.get_args(annotation)[0])
    return _SCALAR_KINDS.get(annotation)


def _check(op: Op) -> None:
    if not op.name.isidentifier():
        raise ValueError("its name must be an identifier; a domain goes in `domain`")
    if without_number(op.name) != op.name:
        raise ValueError("its name cannot end in `__` and a number, as those of stored bodies do")
    if op.domain in ("", "ai.onnx"):
        raise ValueError("it cannot be in ONNX's own domain; name yours in `domain`")
    if not op.outputs:
        raise ValueError("it has no outputs")
    settled = {each.type for each in op.inputs if not each.optional and isinstance(each.type, str)}
    for variable, allowed in op.types.items():
        if variable not in settled or not allowed:
            raise ValueError(f"the type variable {variable} needs dtypes and a required input")
    if op.decompose is None and not any(map(op.runs_in_session, op.bindings())):
        raise ValueError("strings need a decomposition, because sessions cannot share them")
    keywords = [attribute.name for attribute in op.attributes] + [NUM_OUTPUTS] * op.is_variadic
    names = [operand.name for operand in op.inputs]
    _check_call("shapes", op.shapes, names, keywords)
    _check_call("decompose", op.decompose, ["builder", *names], keywords)
    if callable(op.row_inputs):
        _check_call("row_inputs", op.row_inputs, names, keywords)
    elif isinstance(op.row_inputs, str) or not set(op.row_inputs) <= set(names):
        raise ValueError(f"`row_inputs` must be a list of names from ({', '.join(names)})")
    _check_call("samples", op.samples, ["random", *op.types], [])
    for role, kernel in (("cpu", op.cpu), ("cuda", op.cuda)):
        if not isinstance(kernel, str):
            _check_call(role, kernel, ["ctx", *names, *keywords], [])
        elif ":" not in kernel:
            raise ValueError(f'`{role}` must be a function or "module:function"')


def _check_call(
    role: str, function: Callable[..., Any] | None, positional: list[str], keywords: list[str]
) -> None:
    if function is None:
        return
    try:
        inspect.signature(function).bind(*positional, **dict.fromkeys(keywords))
    except TypeError as error:
        expected = ", ".join(positional + ["*"] * bool(keywords) + keywords)
        raise ValueError(f"`{role}` must take ({expected}): {error}") from None

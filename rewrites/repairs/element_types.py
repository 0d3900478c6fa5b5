"""Following element types through a graph as ONNX defines them.

Every model pays for this before it is rewritten, so it looks at no shapes and caches by op.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from opwright.graph import schemas
from opwright.models.graphs import subgraphs

Types: TypeAlias = dict[ir.Value | None, ir.DataType | None]

_BY_NAME = {f"tensor({each.name.lower()})": each for each in ir.DataType}


class Tie(NamedTuple):
    """Inputs and outputs of a node, by position, that must have one type."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    allowed: frozenset[ir.DataType]


class Typing(NamedTuple):
    results: Sequence[ir.DataType | None]
    """None where the inputs do not decide."""
    broken: Sequence[Tie]
    """Those whose inputs are of several types, or of one that the op does not take."""


def declared(value: ir.Value) -> ir.DataType | None:
    type_ = value.type
    return type_.dtype or None if isinstance(type_, ir.TensorType) else None


def in_order(graph: ir.Graph, types: Types) -> Iterator[ir.Node]:
    """Every node, after its subgraphs. The types of inputs and weights are entered on the way."""
    types.update((value, declared(value)) for value in graph.inputs)
    for value in graph.initializers.values():
        types[value] = None if value.const_value is None else value.const_value.dtype
    for node in list(graph):
        for body in subgraphs(node) if node.attributes else ():
            yield from in_order(body, types)
        yield node


def typing_of(node: ir.Node, types: Types, opset: int) -> Typing:
    if (chosen := chosen_type(node)) is not None:
        return Typing([chosen], ())
    op_type = "" if node.domain else node.op_type
    return _typing(op_type, opset, tuple(map(types.get, node.inputs)), len(node.outputs))


def chosen_type(node: ir.Node) -> ir.DataType | None:
    """The type that a Cast or a constant names in an attribute."""
    if node.op_type not in ("Cast", "Constant", "ConstantOfShape") or node.domain:
        return None
    attribute = node.attributes.get("to" if node.op_type == "Cast" else "value")
    if attribute is None or len(node.outputs) != 1:
        return None
    if attribute.type == ir.AttributeType.TENSOR:
        return ir.DataType(attribute.value.dtype)
    is_code = attribute.type == ir.AttributeType.INT and attribute.value in _BY_NAME.values()
    return ir.DataType(attribute.value) or None if is_code else None


@functools.cache
def _typing(
    op_type: str, opset: int, given: tuple[ir.DataType | None, ...], outputs: int
) -> Typing:
    results: list[ir.DataType | None] = [None] * outputs
    broken = []
    for tie in _ties(op_type, opset, len(given), outputs):
        found = {given[place] for place in tie.inputs} - {None}
        if len(found) > 1 or not found <= tie.allowed:
            broken.append(tie)
        if len(candidates := found or tie.allowed) == 1:
            for place in tie.outputs:
                (results[place],) = candidates
    return Typing(results, broken)


@functools.cache
def _ties(op_type: str, opset: int, inputs: int, outputs: int) -> Sequence[Tie]:
    # PyTorch puts tensors of several types in the lists that it passes to its own operators.
    if (schema := schemas.find(op_type, opset)) is None or op_type == "SequenceConstruct":
        return ()
    places: Mapping[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, (formals, count) in enumerate(((schema.inputs, inputs), (schema.outputs, outputs))):
        for place in range(count if formals else 0):
            if (formal := formals[min(place, len(formals) - 1)]).is_homogeneous:
                places[formal.type_str][side].append(place)
    names = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    return [
        Tie(tuple(read), tuple(made), frozenset(allowed))
        for variable, (read, made) in places.items()
        if (allowed := [_BY_NAME[n] for n in names.get(variable, [variable]) if n in _BY_NAME])
    ]


def tied_values(start: ir.Value, opset: int) -> list[ir.Value]:
    """`start` and every value that must have its type."""
    found, seen = [start], {start}
    for value in found:
        for node in filter(None, (value.producer(), *value.consumers())):
            for read, made in _tied_in(node, opset):
                if value in read or value in made:
                    found += [each for each in dict.fromkeys(read + made) if each not in seen]
                    seen.update(read + made)
    return found


def heirs_of(start: ir.Value, opset: int) -> list[ir.Value]:
    """`start` and the later values that take their type from it alone, the nearest first."""
    found = [start]
    for value in found:
        for node in value.consumers():
            for read, made in _tied_in(node, opset):
                found += made if set(read) == {value} else ()
    return found


def expected_of(start: ir.Value, opset: int) -> ir.DataType | None:
    return next(filter(None, map(declared, heirs_of(start, opset))), None)


def _tied_in(node: ir.Node, opset: int) -> Iterator[tuple[list[ir.Value], list[ir.Value]]]:
    op_type = "" if node.domain else node.op_type
    for tie in _ties(op_type, opset, len(node.inputs), len(node.outputs)):
        read = [value for place in tie.inputs if (value := node.inputs[place]) is not None]
        yield read, [node.outputs[place] for place in tie.outputs]

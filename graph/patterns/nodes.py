"""The pattern for a node: `op.Add(op.MatMul("x", "weights"), "bias")`."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from opwright.graph import schemas
from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.facts import constant_of, shape_of
from opwright.graph.patterns.census import Census
from opwright.graph.patterns.leaves import ROUNDING, Capture, Operand, as_pattern
from opwright.graph.patterns.pattern import Partial, Pattern, Search, Through
from opwright.models.errors import DefinitionError
from opwright.models.graphs import describe, op_name
from opwright.ops import catalog
from opwright.ops.record import Op

_COMMUTATIVE = frozenset("Add And Equal Max Min Mul Or Sum Xor".split())
# As the value of `axis` or `axes`: the last axis of the first input, counted from either end.
LAST_AXIS = "the last axis"


class CanonicalNode(NamedTuple):
    """Nodes of the graph, read as one node of a canonical op. The graph itself stays as it is."""

    inputs: Sequence[Value | None]
    attributes: Mapping[str, Any]
    nodes: Sequence[ir.Node]
    other_outputs: Sequence[Value | None] = ()
    """What replaces the later outputs of the last node, if it has any."""


class CanonicalOp(NamedTuple):
    """An operation that exporters spell in several ways. Call it to make a pattern, as for `op`."""

    name: str
    roots: tuple[str, ...]
    """The ops in which a spelling can end."""
    attributes: tuple[str, ...]
    read: Callable[[Builder, ir.Node], CanonicalNode | None]
    """Given the last node. It may write nodes that adapt an input, or raise Decline."""
    signs: tuple[str, ...] = ()
    """Every spelling has one of these ops. They are rarer than its roots."""

    def __call__(self, *operands: Operand | EllipsisType, **attributes: Any) -> Pattern:
        if unknown := attributes.keys() - {*self.attributes}:
            raise DefinitionError(f"{self.name} has no attribute {min(unknown)}")
        return _Node(self.roots, self, *operands, **attributes)


class _Node(Pattern):
    def __init__(
        self,
        roots: tuple[str, ...],
        canonical: CanonicalOp | None,
        /,
        *operands: Operand | EllipsisType,
        **attributes: Any,
    ) -> None:
        self.roots, self._canonical, self._attributes = roots, canonical, attributes
        self._name = canonical.name if canonical else " or ".join(roots)
        self._takes_more = ... in operands[-1:]
        listed: Sequence[Any] = operands[:-1] if self._takes_more else operands
        patterns = list(map(as_pattern, listed))
        self._operands = [Through(each) if each.size else each for each in patterns]
        self.size = 1 + sum(each.size for each in patterns)

    def may_match(self, census: Census) -> bool:
        if not census.has_any(self.roots):
            return False
        if self._canonical:  # its operands may be nodes that are written as it is read
            return census.has_any(self._canonical.signs or self.roots)
        return all(each.may_match(census) for each in self._operands)

    def ways(
        self, search: Search, value: Value | None, reader: ir.Node | None, partial: Partial
    ) -> Iterator[Partial]:
        node = None if value is None else value.producer()
        is_candidate = node is not None and op_name(node) in self.roots and value is node.outputs[0]
        try:
            found = self._read(search.g, node) if node is not None and is_candidate else None
        except Decline as reason:
            search.reject([str(reason)])
            return
        if node is None or found is None:
            search.miss(partial, lambda: self._wrong_source(value, reader))
            return
        partial = partial._replace(
            private=(*partial.private, *found.nodes),
            progress=partial.progress + 1,
            other_outputs=partial.other_outputs if reader else found.other_outputs,
        )
        partial, count = self._with_attributes(node, found, partial), len(self._operands)
        if not self._takes_more and any(found.inputs[count:]):
            search.miss(partial, lambda: f"{describe(node)} has more inputs than the pattern")
            return
        inputs = [*found.inputs, *[None] * count][:count]
        yield from self._operand_ways(search, inputs, node, partial)
        is_pair = len(found.inputs) == 2 and count > 0 and not self._canonical
        if is_pair and op_name(node) in _COMMUTATIVE:
            yield from self._operand_ways(search, found.inputs[::-1][:count], node, partial)

    def _read(self, g: Builder, node: ir.Node) -> CanonicalNode | None:
        if self._canonical:
            return self._canonical.read(g, node)
        inputs = list(node.inputs)
        attributes = {name: attribute_of(g, node, name) for name in self._attributes}
        # Newer opsets take as inputs what older ones take as attributes. A pattern covers both.
        since, names = schemas.FORMER_ATTRIBUTES.get(op_name(node), (0, ()))
        for position, name in enumerate(names if g.opset >= since else (), 1):
            if name in attributes and position < len(inputs):
                known, inputs[position] = constant_of(inputs[position]), None
                attributes[name] = None if known is None else known.tolist()
        return CanonicalNode(inputs, attributes, [node])

    def _with_attributes(self, node: ir.Node, found: CanonicalNode, partial: Partial) -> Partial:
        for name, wanted in self._attributes.items():
            given = found.attributes[name]
            if isinstance(wanted, Capture):
                captured = partial.capturing(wanted.name, given)
                partial = captured or partial.objecting(f"{describe(node)} has another {name}")
            elif not _is_wanted(given, wanted, found.inputs):
                has = f"no constant {name}" if given is None else f"{name} {given}"
                partial = partial.objecting(f"{describe(node)} has {has}, not {wanted}")
        return partial

    def _operand_ways(
        self, search: Search, inputs: Sequence[Value | None], node: ir.Node, partial: Partial
    ) -> Iterator[Partial]:
        """`inputs` are those that are left, and belong to the last of the operands."""
        if not inputs:
            yield partial
            return
        for found in self._operands[-len(inputs)].ways(search, inputs[0], node, partial):
            yield from self._operand_ways(search, inputs[1:], node, found)

    def _wrong_source(self, value: Value | None, reader: ir.Node | None) -> str:
        producer = None if value is None else value.producer()
        source = describe(producer) if producer else repr(value.name) if value else "nothing"
        who = describe(reader) if reader else "it"
        return f"{who} reads {source}, where the pattern has {self._name}"


def attribute_of(g: Builder, node: ir.Node, name: str) -> Any:
    """As the node gives it, or else the op's default, or else None."""
    if name in node.attributes:
        given = node.attributes[name].value
        return list(given) if isinstance(given, tuple) else given
    if known := catalog.find(node.domain, node.op_type):
        return next((each.default for each in known.attributes if each.name == name), None)
    schema = schemas.find(node.op_type, g.opset, node.domain)
    declared = schema.attributes.get(name) if schema else None
    if declared is None or not declared.default_value.type:
        return None
    default = onnx.helper.get_attribute_value(declared.default_value)
    return default.decode() if isinstance(default, bytes) else default


def is_last_axis(axes: Any, tensor: Value | None) -> bool:
    rank = len((shape_of(tensor) if tensor else None) or ())
    return np.ravel(axes).tolist() in ([-1], [rank - 1])


def _is_wanted(given: Any, wanted: Any, inputs: Sequence[Value | None]) -> bool:
    if wanted is LAST_AXIS:
        return is_last_axis(given, inputs[0])
    if isinstance(wanted, float) and isinstance(given, float):
        return bool(np.isclose(given, wanted, rtol=ROUNDING, atol=0))
    return bool(given == (list(wanted) if isinstance(wanted, tuple) else wanted))


_Maker: TypeAlias = Callable[..., Pattern]


class _Ops:
    """`op.Add(...)` for a standard op; `op("Mul", MY_OP, "domain::Name")(...)` for any of several.

    The operands cover every input of the node, unless the last is `...`. Attributes that the
    pattern does not name may have any value.
    """

    def __getattr__(self, op_type: str) -> _Maker:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        if schemas.find(op_type, schemas.NEWEST_OPSET) is None:
            raise DefinitionError(f'ONNX has no op {op_type}; write op("domain::{op_type}")')
        return self(op_type)

    def __call__(self, *ops: str | Op) -> _Maker:
        names = tuple(each if isinstance(each, str) else each.qualified_name for each in ops)
        return functools.partial(_Node, names, None)


op = _Ops()

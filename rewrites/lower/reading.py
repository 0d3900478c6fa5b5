"""Helpers that the decompositions share: reading a node, and widening 16-bit floats."""

from collections.abc import Sequence
from typing import Any, overload

import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.graph.removal import is_read
from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.models.graphs import attribute_values
from opwright.rewrites.engine.rule import Site


def optional_inputs(node: ir.Node, start: int, stop: int) -> list[Value | None]:
    """The inputs at these positions, of which the node may have no later one."""
    for position, value in enumerate(node.inputs[stop:], stop):
        if value is not None:
            raise Decline(f"its input {position} ({value.name!r}) is not supported")
    return [*node.inputs, *[None] * stop][start:stop]


def settings(node: ir.Node, **defaults: Any) -> dict[str, Any]:
    """The node's attributes over these defaults. Any other attribute might change its meaning."""
    given = attribute_values(node)
    if unknown := given.keys() - defaults.keys():
        raise Decline(f"its attribute {min(unknown)} is not supported")
    return defaults | given


def outputs_for(node: ir.Node, *results: Value | None) -> list[Value | None]:
    """As many results as the node has outputs."""
    return [*results, *[None] * len(node.outputs)][: len(node.outputs)]


def is_wanted(node: ir.Node, position: int) -> bool:
    return position < len(node.outputs) and is_read(node.outputs[position])


def working_type(dtype: DType) -> DType:
    """A fused kernel rounds a 16-bit result once, so its steps are taken in float32."""
    return dtypes.FLOAT32 if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16) else dtype


def widened(g: Builder, value: Value) -> Value:
    return g.cast(value, working_type(g.dtype(value)))


def count_to(g: Builder, size: Value) -> Value:
    """0, 1, ... up to a size given as a vector of one element."""
    return g.Range(0, g.Squeeze(size, [0]), 1)


@overload
def add_if_present(g: Builder, value: Value, other: Value | None) -> Value: ...
@overload
def add_if_present(g: Builder, value: Value | None, other: Value | None) -> Value | None: ...
def add_if_present(g: Builder, value: Value | None, other: Value | None) -> Value | None:
    """The sum of those that are there, in the dtype of the first."""
    if value is None or other is None:
        return other if value is None else value
    return g.Add(value, g.cast(other, g.dtype(value)))


def is_asked_for(g: Site, node: ir.Node, rule_name: str) -> bool:
    """For a rule that mends one quirk, and is of no use against any other objection."""
    objection = g.target.objection(node, g.facts)
    return objection is not None and objection.only_rule == rule_name


def if_it_runs(g: Site, result: Value, *ops: str) -> Value | None:
    """None if the target lacks one of these ops as it was written, on which the form rests."""
    needed = (node for node in g.nodes if node.op_type in ops)
    objections = filter(None, (g.target.objection(node, g.facts) for node in needed))
    return result if all(each.only_rule for each in objections) else None


def again(g: Site, node: ir.Node, inputs: Sequence[Value | None]) -> list[Value]:
    """The same node on other inputs."""
    results = g.emit(
        node.domain, node.op_type, inputs, list(node.attributes.values()), len(node.outputs)
    )
    for old, new in zip(node.outputs, results, strict=True):
        new.name = old.name and new.name  # an output that is not asked for
    return results

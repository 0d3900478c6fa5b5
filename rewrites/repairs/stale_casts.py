"""Casts and constants that a converter to float16 left in their old type."""

import onnx_ir as ir

from opwright.models.flaws import Flaw
from opwright.models.graphs import describe
from opwright.rewrites.repairs.casting import Caster
from opwright.rewrites.repairs.element_types import Types, chosen_type, declared, tied_values
from opwright.rewrites.repairs.wording import flaw_of, name_of

_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOATS = (*_HALVES, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def repair_stale_casts(
    nodes: list[ir.Node], types: Types, opset: int, caster: Caster
) -> list[Flaw]:
    """The values that are tied to a node's result say whether the node or its label is stale."""
    flaws: list[Flaw] = []
    seen: set[ir.Value] = set()
    for node in nodes:
        if chosen_type(node) in _FLOATS and node.outputs[0] not in seen:
            tied = tied_values(node.outputs[0], opset)
            seen.update(tied)
            flaws += _repair_among(tied, types, caster)
    return flaws


def _repair_among(tied: list[ir.Value], types: Types, caster: Caster) -> list[Flaw]:
    makers = [node for value in tied if (node := value.producer()) and chosen_type(node) in _FLOATS]
    promised = {declared(value) for value in tied if value.is_graph_output()} - {None}
    suspects = {node: wanted for node in makers if (wanted := _wanted(node, promised))}
    members = set(tied)
    sources = [value for value in tied if not _follows_from(value, members)]
    settled = {types.get(value) for value in sources if value.producer() not in suspects}
    settled = (settled | promised) - {None}
    flaws = []
    for node, wanted in suspects.items():
        made = chosen_type(node)
        problem = (
            f"{describe(node)} makes {name_of(made)}, but the file declares "
            f"{node.outputs[0].name!r} as {name_of(wanted)}"
        )
        if declared(node.outputs[0]) != wanted:
            if settled != {wanted}:
                continue
            problem = f"{describe(node)} makes {name_of(made)} for a {name_of(wanted)} output"
        if settled == {wanted}:
            _retype(node, wanted, caster)
            flaws.append(flaw_of(node, problem, f"it now makes {name_of(wanted)}"))
        elif settled != {made}:  # or else only the label is stale, which is corrected later
            either = f"either it should make {name_of(wanted)}, or the value is {name_of(made)}"
            flaws.append(flaw_of(node, problem, either, is_repaired=False))
    return flaws


def _wanted(node: ir.Node, promised: set[ir.DataType | None]) -> ir.DataType | None:
    """Another type that the file expects of the node. Without a label, the outputs may name one."""
    made, label = chosen_type(node), declared(node.outputs[0])
    if label is not None:
        return label if label != made and label in _FLOATS else None
    is_left_wide = node.op_type != "Constant" and made == ir.DataType.FLOAT
    return next((half for half in _HALVES if is_left_wide and promised == {half}), None)


def _follows_from(value: ir.Value, members: set[ir.Value]) -> bool:
    node = value.producer()
    return node is not None and chosen_type(node) is None and not members.isdisjoint(node.inputs)


def _retype(node: ir.Node, dtype: ir.DataType, caster: Caster) -> None:
    if node.op_type == "Cast":
        node.attributes.add(ir.AttrInt64("to", int(dtype)))
    else:  # rounding the constant here would hide a mask's overflow
        caster.cast_output(node, dtype)

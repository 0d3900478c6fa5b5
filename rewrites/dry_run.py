"""Every node that a target objects to, and whether a rewrite gets rid of it."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from opwright.graph.facts import Facts, import_opsets
from opwright.models.errors import IllegalModelError
from opwright.models.flaws import Flaw
from opwright.models.graphs import all_nodes, node_label
from opwright.rewrites import passes
from opwright.rewrites.engine.discovery import all_rules
from opwright.rewrites.engine.driver import Driver
from opwright.rewrites.engine.rule import Stage
from opwright.rewrites.repairs import annotations
from opwright.rewrites.repairs.types import repair_types
from opwright.rewrites.targets import Target
from opwright.rewrites.targets.kernels import data_type_of
from opwright.rewrites.targets.objections import Objection

# Rules hand a node's metadata on to the nodes that make its outputs in its place.
_NUMBER_KEY = "opwright.number"


class Verdict(NamedTuple):
    node: ir.Node | None
    """None if it is about the whole file."""
    dtype: str
    objection: Objection
    obstacle: str | None
    """Why a rewrite does not mend it. None if it does."""


def dry_run(model: ir.Model, target: Target) -> tuple[list[Verdict], list[Flaw]]:
    """The nodes are judged as they are once the file's flaws have been repaired."""
    nodes = list(all_nodes(model))
    copy = model.clone()
    for number, node in enumerate(all_nodes(copy)):
        node.metadata_props[_NUMBER_KEY] = str(number)
    flaws = repair_types(copy)
    import_opsets(copy)
    facts = Facts(copy)
    recorder = _Recorder(target.runtimes)
    Driver(facts, recorder, [rule.name for rule in all_rules()]).run(copy.graph, Stage.LOWER)
    stamps = list(_objections_to_stamps(model, target))
    flaws += annotations.restore_repaired(facts)
    ambiguous = {name for flaw in flaws if not flaw.is_repaired for name in flaw.nodes}
    found = [each for each in recorder.found if node_label(nodes[each[0]]) not in ambiguous]
    if not stamps and not found:
        return [], flaws
    try:
        obstacles, otherwise = _obstacles(copy, target), None
    except IllegalModelError as error:
        obstacles, otherwise = {}, str(error)
    if copy.opset_imports[""] > target.opsets[-1]:
        otherwise = otherwise or next(iter(obstacles.values()), None)
    return [
        *(Verdict(None, "", Objection(cause), otherwise) for cause in stamps),
        *(
            Verdict(nodes[number], dtype, cause, obstacles.get(number, otherwise))
            for number, dtype, cause in found
        ),
    ], flaws


@dataclass(frozen=True)
class _Recorder(Target):
    """Notes each objection and raises none, so that the model stays as it is."""

    found: dict[tuple[int, str, Objection], None] = dataclasses.field(default_factory=dict)

    def objection(self, node: ir.Node, facts: Facts) -> None:
        # A node of our ops runs as it is if the file holds its decomposition.
        target = Target(self.runtimes, node.op_identifier() in facts.model.functions)
        if (cause := target.objection(node, facts)) and _NUMBER_KEY in node.metadata_props:
            self.found[int(node.metadata_props[_NUMBER_KEY]), data_type_of(node, facts), cause] = (
                None
            )


def _objections_to_stamps(model: ir.Model, target: Target) -> Iterator[str]:
    opset, opsets = model.opset_imports.get(""), target.opsets
    if opset is not None and opset not in opsets:
        yield f"it has opset {opset}, and {target.name} takes {opsets[0]} to {opsets[-1]}"
    if model.ir_version > (newest := target.newest_ir_version):
        yield f"it has IR version {model.ir_version}, and {target.name} takes up to {newest}"


def _obstacles(model: ir.Model, target: Target) -> dict[int, str]:
    """What a rewrite leaves, by the number of the node that it came from."""
    log = passes.rewrite_in_place(model, target)
    return {
        number: log.explanation(node)
        for node in (*log.wrong, *log.illegal)
        if node.graph is not None
        for number in _origins(node)
    }


def _origins(node: ir.Node) -> Iterator[int]:
    """A node that a rule wrote leads to one that stands for the replaced node."""
    pending, seen = [node], {node}
    while pending:
        node = pending.pop()
        if _NUMBER_KEY in node.metadata_props:
            yield int(node.metadata_props[_NUMBER_KEY])
            continue
        readers = {use.node for value in node.outputs for use in value.uses()} - seen
        seen |= readers
        pending += readers

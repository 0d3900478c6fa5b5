"""Which opset and IR version a rewritten model gets."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, cast

import onnx_ir as ir

from opwright.graph import removal, schemas
from opwright.graph.builder import Builder, Decline, NeedsOpset
from opwright.graph.facts import Facts
from opwright.models.errors import IllegalModelError, InputError
from opwright.models.graphs import op_name
from opwright.rewrites.engine.driver import Driver
from opwright.rewrites.engine.rule import Site, Stage
from opwright.rewrites.opsets import attention, moving, negatives
from opwright.rewrites.targets import Target
from opwright.rewrites.targets.objections import Objection

RULE_NAME = "convert-opset"
_FIRST_IR_WITH_FEEDABLE_INITIALIZERS = 4
_FIRST_IR_WITH_OVERLOADS = 10


def rewrite_at_best_opset(
    driver: Driver, opset: int | None, run_passes: Callable[[], None]
) -> None:
    """End at `opset`. Without one, stay at the model's own unless the target or a rule cannot.

    Nodes that keep the model from getting there are left in the driver's log as illegal.
    """
    facts, target = driver.facts, driver.target
    original, ceiling = facts.opset, opset or target.opsets[-1]
    if ceiling not in target.opsets:
        span = f"{target.opsets[0]} to {target.opsets[-1]}"
        raise InputError(f"{target.name} takes the opsets from {span}, not {opset}")
    run_passes = _without_negatives(driver, run_passes)
    is_too_old = original < target.opsets[0] and target.opsets[0] > schemas.OLDEST_OPSET
    _move(driver, opset or (target.opsets[0] if is_too_old else min(original, ceiling)))
    _rising_as_needed(driver, run_passes)
    if facts.opset > ceiling:
        _descend(driver, ceiling, run_passes)
    elif opset is None and (older := _opset_with_kernels(driver)) < facts.opset:
        illegal = dict(driver.log.illegal)
        if _move(driver, older):
            driver.log.illegal = illegal
        _rising_as_needed(driver, run_passes)
    if facts.opset != original or opset is not None:
        _set_ir_version(facts.model, may_lower=facts.opset <= original)


def _without_negatives(driver: Driver, run_passes: Callable[[], None]) -> Callable[[], None]:
    """Rules and newer models use negative axes and indices freely; old opsets do not take them."""
    facts, graph = driver.facts, driver.facts.model.graph
    settled = set(graph.all_nodes()) if facts.opset < negatives.FIRST_OPSET else set()

    def run() -> None:
        run_passes()
        while facts.opset < negatives.FIRST_OPSET:
            pending = [node for node in graph.all_nodes() if node not in settled]
            try:
                changed = [node for node in pending if moving.remove_negatives(facts, node)]
            except Decline as reason:
                raise NeedsOpset(negatives.FIRST_OPSET) from reason
            settled.update(pending)
            if not changed:
                return
            driver.log.changes[RULE_NAME, "negative axes and indices"] += len(changed)
            driver.run(graph, Stage.LOWER)  # the target may lack what that wrote

    return run


def _descend(driver: Driver, opset: int, run_passes: Callable[[], None]) -> None:
    illegal = dict(driver.log.illegal)
    if obstacles := _move(driver, opset):
        driver.log.illegal = obstacles | illegal
        return
    try:
        run_passes()
    except NeedsOpset as need:
        message = f"the rewrite needs opset {need.opset}, but must end at {opset}"
        raise IllegalModelError(message) from None


def _rising_as_needed(driver: Driver, work: Callable[[], None]) -> None:
    while True:
        try:
            return work()
        except NeedsOpset as need:
            _restate(driver, need.opset)


def _move(driver: Driver, opset: int) -> dict[ir.Node, str]:
    """Give the model this opset, or return the nodes that it lacks and that no rule could lower."""
    if opset < driver.facts.opset:
        driver.inline_functions()  # their bodies are written at the old opset
        driver.log.illegal = {}
        _lower_for(driver, _OlderOpset(driver.target, opset))
        obstacles = {
            node: why for node, why in driver.log.illegal.items() if node.graph is not None
        }
        if obstacles:
            return obstacles
    if opset != driver.facts.opset:
        _restate(driver, opset)
    return {}


def _lower_for(driver: Driver, stand_in: "_OtherOpset") -> None:
    target, driver.target = driver.target, cast(Target, stand_in)
    try:
        _rising_as_needed(driver, lambda: driver.run(driver.facts.model.graph, Stage.LOWER))
    finally:
        driver.target = target


def _restate(driver: Driver, opset: int) -> None:
    facts, source = driver.facts, driver.facts.opset
    driver.inline_functions()
    nodes = facts.model.graph.all_nodes()
    changing = (node for node in nodes if attention.loses_its_zeros(node, source, opset))
    if not all(map(attention.takes_an_infinite_mask, changing)):
        _lower_for(driver, _NewerOpset(driver.target, opset))
    facts.model.opset_imports[""] = opset
    try:
        changed = moving.move_graph(facts, facts.model.graph, source)
    except Decline as reason:
        raise IllegalModelError(str(reason)) from reason
    driver.log.changes[RULE_NAME, f"opset {source} to {opset}"] += changed


class _OtherOpset:
    """A target that objects only to the nodes that cannot be restated for this opset."""

    def __init__(self, target: Target, opset: int) -> None:
        self._target, self._opset = target, opset

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)


class _NewerOpset(_OtherOpset):
    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        if op_name(node) == "Attention" and attention.hides_at_lowest(node, facts.opset):
            return Objection(f"its wholly masked rows would change at opset {self._opset}")
        return None


class _OlderOpset(_OtherOpset):
    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        try:
            moving.restated(Builder(facts, ""), node, facts.opset, self._opset)
        except Decline as reason:
            return Objection(f"it cannot be written at opset {self._opset}: {reason}")
        return None


def _opset_with_kernels(driver: Driver) -> int:
    standard = [node for node in driver.log.illegal if node.graph is not None and not node.domain]
    older = (older_opset_that_runs(node, driver.target, driver.facts) for node in standard)
    return min(filter(None, older), default=driver.facts.opset)


def older_opset_that_runs(node: ir.Node, target: Target, facts: Facts) -> int | None:
    """Runtimes lag behind ONNX, and may run an illegal node in an older version of its op."""
    opset, oldest = facts.opset, max(target.opsets[0], schemas.OLDEST_OPSET)
    while (schema := schemas.find(node.op_type, opset)) and schema.since_version > oldest:
        opset = schema.since_version - 1
        if _OlderOpset(target, opset).objection(node, facts):
            break
        with _stamped(facts.model, opset):
            if not target.objection(node, facts):
                return opset
    return None


def runs_at_opset(write: Callable[[Builder], object], opset: int, site: Site) -> bool:
    """Whether the target would take the nodes that `write` gives, were the model to go that far."""
    if opset > site.target.opsets[-1]:
        return False
    g = Builder(site.facts, "")
    with _stamped(site.facts.model, max(opset, site.opset)):
        try:
            write(g)
            return not any(site.target.objection(node, site.facts) for node in g.nodes)
        finally:
            removal.discard(g.nodes)


@contextlib.contextmanager
def _stamped(model: ir.Model, opset: int) -> Iterator[None]:
    actual, model.opset_imports[""] = model.opset_imports[""], opset
    try:
        yield
    finally:
        model.opset_imports[""] = actual


def _set_ir_version(model: ir.Model, may_lower: bool) -> None:
    """The runtimes that need an older opset also refuse a newer IR version."""
    needed, version = moving.oldest_ir_version(model), model.ir_version
    if may_lower:
        has_overloads = any(node.overload for node in model.graph.all_nodes())
        floor = _FIRST_IR_WITH_OVERLOADS if has_overloads else _FIRST_IR_WITH_FEEDABLE_INITIALIZERS
        version = min(version, max(needed, floor))
    version = max(version, needed)
    if model.ir_version < _FIRST_IR_WITH_FEEDABLE_INITIALIZERS <= version:
        model.graph.inputs[:] = [each for each in model.graph.inputs if not each.is_initializer()]
    model.ir_version = version

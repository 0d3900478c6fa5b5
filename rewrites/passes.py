"""The order of work."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import onnx_ir as ir

from opwright.graph.facts import Facts, import_opsets
from opwright.graph.schemas import NEWEST_OPSET, OLDEST_OPSET
from opwright.models.errors import InputError
from opwright.models.graphs import all_nodes, op_name
from opwright.rewrites import opsets, stored_bodies
from opwright.rewrites.engine.discovery import all_rules
from opwright.rewrites.engine.driver import Driver
from opwright.rewrites.engine.log import Log
from opwright.rewrites.engine.rule import GraphPass, Stage
from opwright.rewrites.fuse.attention.logits import SOFTMAX_OP
from opwright.rewrites.fuse.attention.products import ATTENTION_OP
from opwright.rewrites.fuse.padding.packing import skip_padded_rows
from opwright.rewrites.lower.standard.quantize import dequantize_weights_too
from opwright.rewrites.recognize.aten.quantized import QUANTIZING_OPS
from opwright.rewrites.repairs import annotations
from opwright.rewrites.targets import Target
from opwright.rewrites.tidying import Tidier


class Pass(NamedTuple):
    work: Stage | GraphPass | Callable[[Driver], None]
    """A sweep with the rules of a stage, a pass over the whole graph, or a step of bookkeeping."""
    when: Callable[[Driver], bool] = lambda driver: True
    only_after_a_change: bool = False
    """Whether it is needless unless the pass before it changed something."""


def _has_quantized_aten(driver: Driver) -> bool:
    return any(op_name(node) in QUANTIZING_OPS for node in all_nodes(driver.facts.model))


def _fuses(driver: Driver) -> bool:
    return driver.target.fuses


def _allows_16_bits(driver: Driver) -> bool:
    return _fuses(driver) and driver.target.allows_16_bits


def _has_fused_attention(driver: Driver) -> bool:
    ops = map(op_name, driver.facts.model.graph)
    return _fuses(driver) and any(op in (ATTENTION_OP, SOFTMAX_OP) for op in ops)


PASSES = (
    Pass(stored_bodies.forget),
    Pass(Stage.PREPARE, _has_quantized_aten),
    Pass(Stage.RECOGNIZE),
    Pass(Stage.FUSE, _fuses),
    Pass(Stage.LOWER),
    # What a lowering wrote, attention above all, may be worth fusing too.
    Pass(Stage.FUSE, _fuses, only_after_a_change=True),
    Pass(Stage.LOWER, _fuses, only_after_a_change=True),
    Pass(Stage.FUSE_LATE, _fuses),
    Pass(skip_padded_rows, _has_fused_attention),
    Pass(Stage.REDUCE_PRECISION, _allows_16_bits),
    Pass(Stage.LOWER, _fuses),
    Pass(dequantize_weights_too),
    Pass(Stage.WIDEN, _fuses),
    Pass(stored_bodies.store),
)
GRAPH_PASSES = tuple(each.work for each in PASSES if isinstance(each.work, GraphPass))


def rewrite_in_place(
    model: ir.Model, target: Target, opset: int | None = None, skipped: Collection[str] = ()
) -> Log:
    """The passes run again whenever the model has to move to another opset."""
    if unknown := set(skipped) - skippable():
        raise InputError(f"there is no rule {min(unknown)!r}; `opwright rules` lists them")
    if opset is not None and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise InputError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    tidier = Tidier(model)
    import_opsets(model, opset)
    driver = Driver(Facts(model), target, skipped)
    opsets.rewrite_at_best_opset(driver, opset, lambda: _run_passes(driver))
    driver.log.flaws = annotations.restore_repaired(driver.facts)
    tidier.tidy(target.newest_ir_version)
    return driver.log


def skippable() -> set[str]:
    return {each.name for each in all_rules()} | {each.name for each in GRAPH_PASSES}


def _run_passes(driver: Driver) -> None:
    driver.log.illegal.clear()
    has_changed = False
    for work, when, only_after_a_change in PASSES:
        changes_before = driver.log.changes.total()
        if (has_changed or not only_after_a_change) and when(driver):
            if isinstance(work, Stage):
                driver.run(driver.facts.model.graph, work)
            elif isinstance(work, GraphPass):
                driver.run_pass(work)
            else:
                work(driver)
        has_changed = driver.log.changes.total() > changes_before

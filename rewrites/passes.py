"""The order of work."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import onnx_ir as ir

from opwright.graph.facts import Facts, import_opsets
from opwright.graph.patterns.census import Census
from opwright.graph.schemas import NEWEST_OPSET, OLDEST_OPSET
from opwright.models.errors import InputError
from opwright.models.graphs import all_nodes, op_name
from opwright.rewrites import opsets, stored_bodies
from opwright.rewrites.engine.discovery import all_rules
from opwright.rewrites.engine.driver import Driver
from opwright.rewrites.engine.log import Log
from opwright.rewrites.engine.rule import GraphPass, Stage
from opwright.rewrites.fuse import on_cuda
from opwright.rewrites.fuse.attention.growing_cache import fuse_growing_cache
from opwright.rewrites.fuse.attention.logits import SOFTMAX_OP
from opwright.rewrites.fuse.attention.products import ATTENTION_OP
from opwright.rewrites.fuse.linear.sharing import hand_over_ranges, join_integer_products
from opwright.rewrites.fuse.low_bit.joining import join_low_bit_products
from opwright.rewrites.fuse.low_bit.tied import store_tied_weights_reshaped
from opwright.rewrites.fuse.padding.packing import skip_padded_rows
from opwright.rewrites.lower.standard.quantize import dequantize_weights_too
from opwright.rewrites.recognize.aten.quantized import QUANTIZING_OPS
from opwright.rewrites.repairs import annotations
from opwright.rewrites.static.sizes import inferred_annotations
from opwright.rewrites.static.splits import join_slices
from opwright.rewrites.targets import Target
from opwright.rewrites.tidying import Tidier


class Pass(NamedTuple):
    work: Stage | GraphPass | Callable[[Driver], None]
    """A sweep with the rules of a stage, a pass over the whole graph, or a step of bookkeeping."""
    when: Callable[[Driver], bool] = lambda driver: True
    only_after_a_change: bool = False
    """Whether it is needless unless the model has changed since the same work was last done."""


def _has_quantized_aten(driver: Driver) -> bool:
    return any(op_name(node) in QUANTIZING_OPS for node in all_nodes(driver.facts.model))


def _folds(driver: Driver) -> bool:
    return driver.folds


def _may_lack_steps(driver: Driver) -> bool:
    target, facts = driver.target, driver.facts
    if target.runs_our_kernels:
        return False
    erfs = (node for node in all_nodes(facts.model) if node.op_type == "Erf")
    return target.computes_in_float16 or any(target.objection(node, facts) for node in erfs)


def _fuses(driver: Driver) -> bool:
    return driver.target.fuses


def _fuses_for_cpu(driver: Driver) -> bool:
    return _fuses(driver) and not driver.target.cuda_ops


def _allows_16_bits(driver: Driver) -> bool:
    return _fuses(driver) and driver.target.allows_16_bits


def _may_fuse_late(driver: Driver) -> bool:
    """A sweep is spared in a model where none of its rules can apply."""
    if not _fuses(driver):
        return False
    census = Census(driver.facts.model)
    return any(rule.may_apply(census) for rule in all_rules() if rule.stage is Stage.FUSE_LATE)


def _has_fused_attention(driver: Driver) -> bool:
    ops = map(op_name, all_nodes(driver.facts.model))
    return _fuses_for_cpu(driver) and any(op in (ATTENTION_OP, SOFTMAX_OP) for op in ops)


def _has_joined_products(driver: Driver) -> bool:
    return any(name == join_low_bit_products.name for name, _ in driver.log.changes)


def _may_have_narrowed(driver: Driver) -> bool:
    """Whether a fused op may stand in a float16 chain."""
    fusions = {name for name, _ in driver.log.changes} & {"fuse-linear", "fuse-norm"}
    return bool(fusions) or _has_fused_attention(driver)


PASSES = (
    Pass(stored_bodies.forget),
    Pass(Stage.PREPARE, _has_quantized_aten),
    Pass(Stage.RECOGNIZE),
    Pass(Stage.FOLD, _folds),
    Pass(Stage.COMPOSE, _may_lack_steps),
    Pass(Stage.FUSE, _fuses),
    Pass(Stage.LOWER),
    # What a lowering wrote, attention above all, may be worth fusing too.
    Pass(Stage.FUSE, _fuses, only_after_a_change=True),
    Pass(Stage.LOWER, _fuses, only_after_a_change=True),
    Pass(Stage.FUSE_LATE, _may_fuse_late),
    Pass(join_low_bit_products, _fuses_for_cpu),
    # A norm that the joined products shared now has one reader.
    Pass(Stage.FUSE_LATE, _has_joined_products),
    Pass(store_tied_weights_reshaped, _fuses_for_cpu),
    Pass(fuse_growing_cache, _has_fused_attention),
    Pass(skip_padded_rows, _has_fused_attention),
    Pass(join_integer_products, _fuses_for_cpu),
    Pass(hand_over_ranges, _fuses_for_cpu),
    Pass(Stage.REDUCE_PRECISION, _allows_16_bits),
    Pass(Stage.LOWER, _fuses, only_after_a_change=True),
    Pass(join_slices, _folds),
    Pass(dequantize_weights_too),
    Pass(Stage.WIDEN, _may_have_narrowed),
    Pass(stored_bodies.store),
)
GRAPH_PASSES = tuple(each.work for each in PASSES if isinstance(each.work, GraphPass))


def rewrite_in_place(
    model: ir.Model,
    target: Target,
    opset: int | None = None,
    skipped: Collection[str] = (),
    static: bool = False,
) -> Log:
    """The passes run again whenever the model has to move to another opset.

    With `static`, or for a target that needs it, whatever follows from fixed sizes is folded.
    """
    if unknown := set(skipped) - skippable():
        raise InputError(f"there is no rule {min(unknown)!r}; `opwright rules` lists them")
    if opset is not None and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise InputError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    tidier = Tidier(model)
    import_opsets(model, opset)
    driver = Driver(Facts(model), target, skipped)
    driver.folds = static or target.needs_static_shapes
    if target.cuda_ops:
        driver.admits = functools.partial(on_cuda.admits, target.cuda_ops)
    opsets.rewrite_at_best_opset(driver, opset, lambda: _run_passes(driver))
    inferred = inferred_annotations(driver.facts) if driver.folds else {}
    driver.log.flaws = annotations.restore_repaired(driver.facts)
    for value, annotation in inferred.items():
        value.type, value.shape = annotation
    tidier.tidy(target.newest_ir_version)
    return driver.log


def skippable() -> set[str]:
    return {each.name for each in all_rules()} | {each.name for each in GRAPH_PASSES}


def _run_passes(driver: Driver) -> None:
    driver.log.illegal.clear()
    changes_when_done: dict[object, int] = {}
    for work, when, only_after_a_change in PASSES:
        is_up_to_date = changes_when_done.get(work) == driver.log.changes.total()
        if (only_after_a_change and is_up_to_date) or not when(driver):
            continue
        if isinstance(work, Stage):
            driver.run(driver.facts.model.graph, work)
        elif isinstance(work, GraphPass):
            driver.run_pass(work)
        else:
            work(driver)
        changes_when_done[work] = driver.log.changes.total()

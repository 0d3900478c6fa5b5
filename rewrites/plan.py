"""The order of work: recognise, fuse, lower for the target, tune, store decompositions, tidy."""

from collections.abc import Collection

import onnx_ir as ir

from opwright.models.errors import InputError
from opwright.models.graphs import all_nodes, nested_graphs, op_name
from opwright.ops.graph.facts import Facts
from opwright.ops.graph.schemas import NEWEST_OPSET, OLDEST_OPSET
from opwright.ops.record import DOMAIN_VERSION
from opwright.rewrites import embedding, opsets
from opwright.rewrites.body_target import BODY_TARGET
from opwright.rewrites.driver import Driver, Log
from opwright.rewrites.fuse.attention.logits import SOFTMAX_OP
from opwright.rewrites.fuse.attention.products import ATTENTION_OP
from opwright.rewrites.opsets.moving import oldest_ir_version
from opwright.rewrites.rule import Stage, all_rules
from opwright.rewrites.targets import Target
from opwright.rewrites.tune.padding import packing

# For a model of foreign nodes alone, which names no standard opset.
_DEFAULT_OPSET = 17
_FIRST_IR_WITH_OVERLOADS = 10
_ATTENDING = (ATTENTION_OP, SOFTMAX_OP)


def rewrite_in_place(
    model: ir.Model,
    target: Target,
    opset: int | None = None,
    skipped: Collection[str] = (),
    ignore_padding: bool = False,
) -> Log:
    if unknown := set(skipped) - {rule.name for rule in all_rules()}:
        raise InputError(f"there is no rule {min(unknown)!r}; `opwright rules` lists them")
    if opset is not None and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise InputError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset}")
    domains_before, functions_before = _domains_in_use(model), _functions_in_use(model)
    had_overloads = _has_overloads(model)
    import_opsets(model, opset)
    facts = Facts(model)
    driver = Driver(facts, target, skipped)
    opsets.rewrite_at_best_opset(
        driver, opset, lambda: _run_stages(driver, skipped, ignore_padding)
    )
    facts.restore()
    model.ir_version = min(model.ir_version, target.newest_ir_version)
    _tidy(model, domains_before, functions_before)
    if had_overloads and not _has_overloads(model):
        _drop_ir_version_of_overloads(model)
    return driver.log


def import_opsets(model: ir.Model, opset: int | None = None) -> None:
    """Give the model a standard opset, and those that only its functions import."""
    for function in model.functions.values():
        for domain, version in function.opset_imports.items():
            model.opset_imports.setdefault(domain, version)
    model.opset_imports.setdefault("", opset or _DEFAULT_OPSET)


def _run_stages(driver: Driver, skipped: Collection[str], ignore_padding: bool) -> None:
    facts, model = driver.facts, driver.facts.model
    driver.log.illegal.clear()
    embedding.forget_bodies(model)
    driver.run(model.graph, Stage.RECOGNIZE)
    if driver.target.fuses:
        driver.run(model.graph, Stage.FUSE)
    changes_before = driver.log.changes.total()
    driver.run(model.graph, Stage.LOWER)
    if driver.target.fuses and driver.log.changes.total() > changes_before:
        # What a lowering writes, attention above all, may be worth fusing too.
        driver.run(model.graph, Stage.FUSE)
        driver.run(model.graph, Stage.LOWER)
    if driver.target.fuses and any(op_name(node) in _ATTENDING for node in model.graph):
        driver.run(model.graph, Stage.TUNE)
        if packing.RULE.name not in skipped:
            packing.skip_padded_rows(facts, driver.log, ignore_padding)
        driver.run(model.graph, Stage.LOWER)
    if driver.target.fuses:
        driver.run(model.graph, Stage.WIDEN)
    embedding.embed_decompositions(Driver(facts, BODY_TARGET, skipped), driver.log)


def _has_overloads(model: ir.Model) -> bool:
    return any(node.overload for node in all_nodes(model))


def _drop_ir_version_of_overloads(model: ir.Model) -> None:
    """A file that had this version only for its overloads would be refused by onnxruntime 1.17."""
    if model.ir_version == _FIRST_IR_WITH_OVERLOADS and not _has_4_bit_weights(model):
        model.ir_version = max(_FIRST_IR_WITH_OVERLOADS - 1, oldest_ir_version(model))


def _has_4_bit_weights(model: ir.Model) -> bool:
    weights = (each for graph in nested_graphs(model.graph) for each in graph.initializers.values())
    return any(each.dtype in (ir.DataType.INT4, ir.DataType.UINT4) for each in weights)


def _domains_in_use(model: ir.Model) -> set[str]:
    return {node.domain for node in all_nodes(model)}


def _functions_in_use(model: ir.Model) -> set[ir.OperatorIdentifier]:
    used: set[ir.OperatorIdentifier] = set()
    pending = [model.graph] if model.functions else []
    while pending:
        called = {node.op_identifier() for graph in nested_graphs(pending.pop()) for node in graph}
        pending += [model.functions[key].graph for key in (called & model.functions.keys()) - used]
        used |= called & model.functions.keys()
    return used


def _tidy(
    model: ir.Model, domains_before: set[str], functions_before: set[ir.OperatorIdentifier]
) -> None:
    """Drop what the rewrite made needless, and import the domains that it brought in."""
    in_use = _functions_in_use(model)
    for key, function in list(model.functions.items()):
        is_stale = function.opset_imports.get("", 0) not in (0, model.opset_imports[""])
        if key not in in_use and (key in functions_before or is_stale):
            del model.functions[key]
    domains = _domains_in_use(model)
    for domain in domains_before - domains - {""}:
        model.opset_imports.pop(domain, None)
    for domain in sorted(domains):
        model.opset_imports.setdefault(domain, DOMAIN_VERSION)

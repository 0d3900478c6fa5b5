"""Load, rewrite, verify: the layers joined up."""

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from opwright import session
from opwright.models import inputs as model_inputs
from opwright.models import loading, runners, saving, verification
from opwright.models.compare import TOLERANCES
from opwright.models.dtypes import FLOAT32, Data
from opwright.models.errors import IllegalModelError, InputError, MismatchError, RunError
from opwright.models.graphs import all_nodes, describe, nested_graphs, op_name
from opwright.models.interpreter import Interpreter
from opwright.models.loading import ModelSource
from opwright.models.randomness import repeatable
from opwright.models.verification import Feeds, Openers, Verification
from opwright.ops import catalog
from opwright.report import Change, Declined, Report
from opwright.rewrites import divergence, plan, targets
from opwright.rewrites.divergence import Side
from opwright.rewrites.driver import Log
from opwright.rewrites.lower.types import narrow_types
from opwright.rewrites.references import find_reference

Inputs = Mapping[str, Data] | Sequence[Mapping[str, Data]]
Shapes = Mapping[str, int | Sequence[int]]

_SECONDS_PER_RUN = 300


@dataclass(frozen=True)
class Result:
    model: ir.Model
    report: Report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model. Nothing at `path` is replaced until all of it is written."""
        saving.save(self.model, path)

    def to_proto(self) -> onnx.ModelProto:
        """The model with all of its weights inside it."""
        return saving.to_proto(self.model)


def rewrite(
    model: ModelSource,
    target: targets.Names = None,
    fuse: bool = False,
    opset: int | None = None,
    verify: bool = True,
    *,
    skip: Collection[str] = (),
    inputs: Inputs = (),
    shapes: Shapes | None = None,
    allow_partial: bool = False,
    allow_narrowing: bool = False,
    ignore_padding: bool = False,
) -> Result:
    """Make a copy of `model` that runs on `target`: "portable", or "cpu" if `fuse` is set.

    `target` is a name, the path of a TOML file, or a list of those. `inputs` and `shapes` are as
    for `verify`. Raises IllegalModelError if some node cannot be made to run there, unless
    `allow_partial` is set, and MismatchError if verification finds a difference. `ignore_padding`
    says that outputs' padded rows are not read, so a fused model may give zeros there.
    """
    if ignore_padding and not fuse:
        raise InputError("--ignore-padding has an effect only with --fuse")
    chosen = targets.find(target, fuse, allow_narrowing)
    result = loading.load(model)
    original = result.clone() if verify else None
    nodes_before = _node_count(result)
    log = plan.rewrite_in_place(result, chosen, opset, skip, ignore_padding)
    if allow_partial and (futile := log.lowered_in_vain()):
        # A lowering that ends on the CPU all the same is only slower, so start again without it.
        result = loading.load(model)
        futile &= {value.name for node in all_nodes(result) for value in node.outputs}
        chosen = dataclasses.replace(chosen, futile=frozenset(futile))
        log = plan.rewrite_in_place(result, chosen, opset, skip, ignore_padding)
    if (illegal := _remaining(log.illegal, log)) and not allow_partial:
        lines = "\n  ".join([f"some nodes cannot run on {chosen.name}:", *illegal])
        raise IllegalModelError(f"{lines}\nIf they may run elsewhere, give --allow-partial.")
    outcome = Verification("unverified", "verification was turned off")
    if original is not None:
        must_load = chosen.runs_our_kernels and not illegal
        candidates = sessions(result) if must_load else sessions_or_reference(result)
        is_narrowed = any(rule == narrow_types.name for rule, _ in log.changes)
        tolerance = TOLERANCES[FLOAT32] if is_narrowed else None
        outcome = _compare(original, result, candidates, inputs, shapes, tolerance, ignore_padding)
        if outcome.status == "mismatch":
            raise MismatchError(f"the rewritten model is not the same: {outcome.detail}")
    report = Report(
        target=chosen.name,
        opset=result.opset_imports[""],
        nodes_before=nodes_before,
        nodes_after=_node_count(result),
        changes=[Change(rule, op, count) for (rule, op), count in log.changes.items()],
        declined=[
            Declined(rule, describe(node), reason)
            for node, reasons in log.declined.items()
            if node.graph is not None
            for rule, reason in reasons.items()
        ],
        verification=outcome,
        illegal=illegal,
        warnings=_remaining(log.wrong, log),
    )
    return Result(result, report)


def verify(
    original: ModelSource,
    other: ModelSource,
    inputs: Inputs = (),
    shapes: Shapes | None = None,
    tolerance: float | None = None,
    ignore_padding: bool = False,
) -> Verification:
    """Compare two models. The outcome is true only if they ran and agreed.

    `inputs` is one set of inputs by name, or several. Without it inputs are generated, and
    `shapes` may pin the shape of an input or the size of a named axis.
    """
    first, second = loading.load(original), loading.load(other)
    candidates = sessions_or_reference(second)
    return _compare(first, second, candidates, inputs, shapes, tolerance, ignore_padding)


def sessions_or_reference(model: ir.Model) -> Openers:
    candidates = sessions(model)
    try:
        next(iter(candidates.values()))()
    except RunError:
        return {"the ONNX reference": _opener(model, Interpreter, find_reference)}
    return candidates


def _compare(
    original: ir.Model,
    result: ir.Model,
    candidates: Openers,
    inputs: Inputs,
    shapes: Shapes | None,
    tolerance: float | None,
    ignore_padding: bool,
) -> Verification:
    if difference := verification.interface_difference(original.graph, result.graph):
        return Verification("mismatch", difference)
    sets = [inputs] if isinstance(inputs, Mapping) else inputs
    given = [model_inputs.conform(feeds, original.graph) for feeds in sets]

    def sides(feeds: Feeds, oracle: str, candidate: str) -> tuple[Side, Side]:
        def run_result(model: ir.Model, further: Feeds) -> list[Data]:
            return {**_oracles(model), **sessions(model)}[candidate]()({**feeds, **further})

        return (original, lambda model, _: _oracles(model)[oracle]()(feeds)), (result, run_result)

    return verification.compare_models(
        original.graph,
        _oracles(original),
        candidates,
        given,
        shapes,
        tolerance,
        ignore_padding,
        locate=lambda *case: divergence.locate(*sides(*case), tolerance),
        agree_at_every_step=lambda *case: divergence.agree_at_every_step(*sides(*case)),
    )


def _oracles(model: ir.Model) -> Openers:
    return {
        "onnxruntime": _opener(model, open_runner, False),
        "the ONNX reference": _opener(model, Interpreter, find_reference),
        "onnxruntime, node by node": _opener(model, Interpreter, find_reference, True),
    }


def _opener(
    model: ir.Model, make: Callable[..., runners.Runner], *settings: object
) -> Callable[[], runners.Runner]:
    return functools.cache(lambda: repeatable(model, lambda copy: make(copy, *settings)))


def sessions(model: ir.Model) -> Openers:
    """Each way in which a user may run the model."""
    calls = {node.op_identifier() for node in all_nodes(model)}
    custom_calls = {call for call in calls if catalog.find(*call[:2])}
    openers = {}
    if custom_calls:
        openers["opwright's kernels"] = _opener(model, open_runner, True)
    if custom_calls <= model.functions.keys():
        openers["onnxruntime"] = _opener(model, open_runner, False)
    return openers


def has_custom_ops(model: ir.Model) -> bool:
    return any(catalog.find(node.domain, node.op_type) for node in all_nodes(model))


def open_runner(
    model: ir.Model, with_kernels: bool = True, timeout_seconds: float | None = _SECONDS_PER_RUN
) -> runners.OnnxRuntimeRunner:
    options = runners.quiet_options()
    if with_kernels:
        session.register(options)
    if session.EXTENSIONS_DOMAIN in model.opset_imports:
        session.register_extensions(options)
    return runners.OnnxRuntimeRunner(model, options, timeout_seconds)


def _node_count(model: ir.Model) -> int:
    return sum(len(graph) for graph in nested_graphs(model.graph))


def _remaining(nodes: Collection[ir.Node], log: Log) -> list[str]:
    """A line for each op and cause."""
    groups: dict[tuple[str, str], list[ir.Node]] = defaultdict(list)
    for node in nodes:
        if node.graph is not None:
            groups[op_name(node), log.explanation(node)].append(node)
    return [
        f"{describe(group[0])}{f' and {len(group) - 1} more' * (len(group) > 1)}: {cause}"
        for (_, cause), group in groups.items()
    ]

"""Load, rewrite, verify: the layers joined up."""

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from opwright import cuda_choice
from opwright.models import loading, saving
from opwright.models.dtypes import Data
from opwright.models.errors import IllegalModelError, InputError, MismatchError, UnverifiedError
from opwright.models.graphs import describe, nested_graphs, op_name
from opwright.models.loading import ModelSource
from opwright.ops.record import Op
from opwright.report import Change, Declined, Report
from opwright.rewrites import passes, targets
from opwright.rewrites.engine.log import Log
from opwright.rewrites.lower.microsoft.matmul_nbits import BLOCKED_OPSET, microsoft_matmul_nbits
from opwright.rewrites.lower.standard.overflowing_masks import keep_mask_in_float32
from opwright.rewrites.lower.types import narrow_types
from opwright.rewrites.repairs.annotations import forget_shapes
from opwright.rewrites.repairs.axis_names import split_by_sizes
from opwright.rewrites.repairs.types import repair_types
from opwright.rewrites.static.sizes import pin_inputs
from opwright.rewrites.targets import interface
from opwright.verification.comparison import Comparison, Sample
from opwright.verification.difference import Tolerance
from opwright.verification.float_activations import with_float_activations
from opwright.verification.on_target import Trial, run_on_targets
from opwright.verification.outcome import TargetRun, Verification, shapes_of

Inputs = Mapping[str, Data] | Sequence[Mapping[str, Data]]
Environments = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None
Shapes = Mapping[str, int | Sequence[int]]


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
    precision: int = 32,
    static: bool = False,
    runtime_env: Environments = (),
) -> Result:
    """Make a copy of `model` that runs on `target`: "portable", or "cpu" if `fuse` is set.

    `target` is a name, the path of a TOML file, or a list of those. `inputs` and `shapes` are as
    for `verify`. Raises IllegalModelError if some node cannot be made to run there, unless
    `allow_partial` is set, MismatchError if verification finds a difference, and UnverifiedError
    if it finds no input to compare on. `ignore_padding` says that outputs' padded rows are not
    read, so a fused model may give zeros there. A `precision` of 16 lets kernels multiply in 16
    bits. `static` makes `shapes` the model's own, and folds what follows from them.

    The result also runs on each target's own runtime, if that is installed here or in one of
    `runtime_env`: Python environments, or folders that hold `node_modules`.
    """
    if ignore_padding and not fuse:
        raise InputError("--ignore-padding has an effect only with --fuse")
    if precision not in (16, 32):
        raise InputError(f"--precision must be 16 or 32, not {precision!r}")
    if precision == 16 and not fuse:
        raise InputError("--precision 16 has an effect only with --fuse")
    listed = [runtime_env] if isinstance(runtime_env, str | os.PathLike) else runtime_env or ()
    environments = [Path(each) for each in listed]
    if environments and not verify:
        raise InputError("--runtime-env has no effect with --no-verify")
    if absent := [each for each in environments if not each.exists()]:
        raise InputError(f"there is no environment at {absent[0]}")
    chosen = targets.find(
        target,
        fuse,
        allows_narrowing=allow_narrowing,
        allows_16_bits=precision == 16,
        allows_partial=allow_partial,
        ignores_padding=ignore_padding,
    )
    result, flaws = loading.load_with_flaws(model)
    flaws += split_by_sizes(result, _given_shapes(inputs, shapes or {}))
    if static:
        pin_inputs(result, shapes or {})
        shapes = None
    original = result.clone() if verify else None
    nodes_before = _node_count(result)
    flaws += repair_types(result)
    if (ambiguous := [str(flaw) for flaw in flaws if not flaw.is_repaired]) and not allow_partial:
        lines = "\n  ".join(["the file is invalid, and has more than one repair:", *ambiguous])
        raise IllegalModelError(f"{lines}\nCorrect it, or export or convert the model again.")
    unfit = interface.objections(result.graph, chosen, _given_shapes(inputs, shapes or {}))
    if unfit and not allow_partial:
        raise IllegalModelError("\n".join(unfit))
    on_cuda = None
    if chosen.may_fuse_on_cuda:
        fused = functools.partial(_fused_for_cuda, result, chosen, opset, skip, static)
        kept_ops, on_cuda = cuda_choice.choose(fused, _input_sets(inputs), shapes or {})
        chosen = dataclasses.replace(chosen, cuda_ops=kept_ops)
    log = passes.rewrite_in_place(result, chosen, opset, skip, static)
    if (illegal := unfit + _remaining(log.illegal, log)) and not allow_partial:
        lines = "\n  ".join([f"some nodes cannot run on {chosen.name}:", *illegal])
        raise IllegalModelError(f"{lines}\nIf they may run elsewhere, give --allow-partial.")
    chosen.finish(result)
    outcome = Verification("unverified", "verification was turned off")
    runs = _not_run(chosen, outcome.detail)
    if original is not None:
        if log.flaws:
            forget_shapes(original, result)
        is_narrowed = any(rule == narrow_types.name for rule, _ in log.changes)
        tolerance = Tolerance(by_column=True, narrowed=is_narrowed)
        samples: list[Sample] = []
        kept = None if chosen.runs_our_kernels else samples
        compared = result
        if not _rounds_activations(chosen, result, log):
            original, compared = map(with_float_activations, (original, result))
        comparison = Comparison(original, compared, tolerance, ignore_padding, kept)
        outcome = comparison.on_inputs(
            _input_sets(inputs), shapes or {}, must_load=chosen.runs_our_kernels and not illegal
        )
        if outcome.status == "mismatch":
            raise MismatchError(f"the rewritten model is not the same: {outcome.detail}")
        if outcome.status == "unverified":
            raise UnverifiedError(
                f"the rewritten model could not be checked: {outcome.detail}. "
                "--no-verify writes it unchecked."
            )
        if illegal:
            runs = _not_run(chosen, "some nodes must run elsewhere")
        else:
            trial = Trial(compared, comparison.engine, samples)
            runs = run_on_targets(chosen.runtimes, environments, trial)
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
        warnings=[
            *_remaining(log.wrong, log),
            *(f"{_first_of(nodes)}: {cost}" for cost, nodes in log.costs.items()),
            *(f"the result has changed at {fault}" for fault in outcome.changed_results),
        ],
        repairs=[str(flaw) for flaw in flaws + log.flaws if flaw.is_repaired] + _mask_repairs(log),
        on_targets=runs,
        cuda=on_cuda,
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
    comparison = Comparison(first, second, Tolerance(tolerance, by_column=True), ignore_padding)
    return comparison.on_inputs(_input_sets(inputs), shapes or {})


def _fused_for_cuda(
    model: ir.Model,
    target: targets.Target,
    opset: int | None,
    skip: Collection[str],
    static: bool,
    ops: frozenset[Op],
) -> ir.Model | None:
    copy, target = model.clone(), dataclasses.replace(target, cuda_ops=ops)
    log = passes.rewrite_in_place(copy, target, opset, skip, static)
    return None if _remaining(log.illegal, log) and not target.allows_partial else copy


def _rounds_activations(target: targets.Target, result: ir.Model, log: Log) -> bool:
    """Whether a MatMulNBits that allows 8-bit activations is sure to get them still."""
    is_lowered = any(rule == microsoft_matmul_nbits.name for rule, _ in log.changes)
    is_restored = result.opset_imports[""] >= BLOCKED_OPSET
    return target.runs_our_kernels and (is_restored or not is_lowered)


def _not_run(target: targets.Target, cause: str) -> list[TargetRun]:
    return [TargetRun(runtime.name, None, cause) for runtime in target.runtimes]


def _input_sets(inputs: Inputs) -> Sequence[Mapping[str, Data]]:
    return [inputs] if isinstance(inputs, Mapping) else inputs


def _given_shapes(inputs: Inputs, shapes: Shapes) -> list[Mapping[str, Sequence[int]]]:
    pinned = {name: shape for name, shape in shapes.items() if not isinstance(shape, int)}
    return [pinned, *map(shapes_of, _input_sets(inputs))]


def _mask_repairs(log: Log) -> list[str]:
    return [
        f"the mask of {count} {op} node{'s' * (count > 1)} overflows in a Cast to float16; it is "
        "now applied in float32"
        for (rule, op), count in log.changes.items()
        if rule == keep_mask_in_float32.name
    ]


def _node_count(model: ir.Model) -> int:
    return sum(len(graph) for graph in nested_graphs(model.graph))


def _remaining(nodes: Collection[ir.Node], log: Log) -> list[str]:
    """A line for each op and cause."""
    groups: dict[tuple[str, str], list[ir.Node]] = defaultdict(list)
    for node in nodes:
        if node.graph is not None:
            groups[op_name(node), log.explanation(node)].append(node)
    return [
        f"{_first_of([*map(describe, group)])}: {cause}" for (_, cause), group in groups.items()
    ]


def _first_of(nodes: Sequence[str]) -> str:
    return nodes[0] + f" and {len(nodes) - 1} more" * (len(nodes) > 1)

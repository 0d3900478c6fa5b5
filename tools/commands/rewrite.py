import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from opwright.tools import console, options

if TYPE_CHECKING:
    from opwright.report import CudaChoice, Declined, Report

# A sequence may not load on another runtime.
_ALWAYS_EXPLAINED = "sequence-"


def main(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="Where to write the result.")],
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME|FILE",
            help="What it must run on; may be repeated. [default: portable; cpu with --fuse]",
        ),
    ] = None,
    opset: Annotated[int | None, typer.Option(help="Convert to this opset.")] = None,
    fuse: Annotated[bool, typer.Option("--fuse", help="Use opwright's kernels.")] = False,
    precision: Annotated[
        int, typer.Option(metavar="16|32", help="With 16, fused kernels may multiply in 16 bits.")
    ] = 32,
    static: Annotated[
        bool, typer.Option("--static", help="Make the sizes of --shape the model's own.")
    ] = False,
    ignore_padding: options.IgnorePadding = False,
    skip: Annotated[list[str] | None, typer.Option(metavar="RULE", help="Turn a rule off.")] = None,
    allow_partial: Annotated[
        bool, typer.Option("--allow-partial", help="Write it even if some nodes will not run.")
    ] = False,
    allow_narrowing: Annotated[
        bool,
        typer.Option(
            "--allow-narrowing", help="Use 32 bits where the target has no 64-bit kernel."
        ),
    ] = False,
    verify: Annotated[bool, typer.Option(help="Compare the result with the original.")] = True,
    runtime_env: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="PATH",
            help="A Python environment or a Node project that has a target's runtime.",
        ),
    ] = None,
    inputs: options.Inputs = None,
    shape: options.Shapes = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Say why rules declined.")
    ] = False,
    json: options.Json = False,
    ops: options.Ops = None,
) -> None:
    """Rewrite a model so that it runs on a target."""
    from opwright import pipeline

    with console.working(f"Rewriting {model.name}"):
        result = pipeline.rewrite(
            model,
            target,
            fuse,
            opset,
            verify,
            skip=skip or (),
            inputs=options.given_inputs(inputs, model),
            shapes=options.parse_shapes(shape),
            allow_partial=allow_partial,
            allow_narrowing=allow_narrowing,
            ignore_padding=ignore_padding,
            precision=precision,
            static=static,
            runtime_env=runtime_env,
        )
    with console.working(f"Writing {output.name}"):
        result.save(output)
    if json:
        console.print_json({"output": str(output), **result.report.as_dict()})
    else:
        _print_report(result.report, output, verbose, fuse)


def _print_report(report: "Report", output: Path, verbose: bool, fuse: bool) -> None:
    if report.changes:
        rows = [(change.rule, change.op, change.count) for change in report.changes]
        console.print_table(("Rule", "Replaced", "Nodes"), rows)
    elif not report.repairs:
        is_blocked = fuse and report.declined
        console.print_text("Nothing was fused." if is_blocked else "Nothing needed to change.")
    if report.cuda:
        _print_cuda_choice(report.cuda)
    for repair in report.repairs:
        console.print_text(f"Repaired: {repair}.")
    for line in _explanations(report.declined, verbose, fuse):
        console.print_text(line)
    for label, lines in (("Will not run", report.illegal), ("Warning", report.warnings)):
        for line in lines:
            console.print_text(f"{label}: {line}")
    outcome = "Verified on" if report.verification else "Not checked:"
    console.print_text(f"{outcome} {report.verification.detail}.")
    for run in report.on_targets if report.verification else ():
        if run.ran_on is None:
            console.print_text(f"Not run on {run.target} itself: {run.detail}.")
        elif run.detail:
            console.print_text(f"Also ran on {run.ran_on}: {run.detail}.")
    console.print_text(
        f"Wrote {output} for {report.target}: opset {report.opset}, "
        f"{report.nodes_before} -> {report.nodes_after} nodes."
    )


def _print_cuda_choice(choice: "CudaChoice") -> None:
    from opwright.models.timing import duration

    if not choice.trials:
        cause = choice.why_not_tried or "no part of the model has a CUDA kernel"
        console.print_text(f"No CUDA kernel was tried, so none was chosen: {cause}.")
        return
    rows = [
        (
            trial.op,
            trial.nodes,
            *(
                duration(each) if each else ""
                for each in (trial.seconds_without, trial.seconds_with)
            ),
            f"{'kept' if trial.is_kept else 'not kept'}; {trial.verdict}",
        )
        for trial in choice.trials
    ]
    console.print_table(("CUDA kernel", "Nodes", "Model without", "Model with", "Choice"), rows)
    console.print_text(f"Timed on this GPU with {choice.timed_on}; --shape sets other sizes.")


def _explanations(declined: "list[Declined]", verbose: bool, fuse: bool) -> list[str]:
    """Without `verbose`, one line stands for the nodes that a rule left for the same reason."""
    groups: dict[object, list[Declined]] = defaultdict(list)
    for number, each in enumerate(declined):
        if verbose or fuse or each.rule.startswith(_ALWAYS_EXPLAINED):
            reason = re.sub("'.*?'", "", each.reason)
            groups[number if verbose else (each.rule, reason)].append(each)
    return [
        f"{first.rule} left {first.node}{f' and {len(rest)} more' * bool(rest)}: {first.reason}"
        for first, *rest in groups.values()
    ]

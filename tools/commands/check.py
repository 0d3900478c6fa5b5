from collections import defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

from opwright.tools import console, options

if TYPE_CHECKING:
    from opwright.legality import Check, Finding

_MOST_NAMES = 3


def main(
    model: options.Model,
    target: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE", help="May be repeated. [default: portable]"),
    ] = None,
    json: options.Json = False,
    ops: options.Ops = None,
) -> None:
    """List every node that will not run on a target, and whether rewrite mends it."""
    from opwright.legality import check

    with console.working(f"Checking {model.name}"):
        result = check(model, target)
    if json:
        console.print_json(result.as_dict())
    else:
        _print_check(result)
    raise typer.Exit(0 if result else 1)


def _print_check(result: "Check") -> None:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in result.findings:
        groups[finding.op, finding.dtype].append(finding)
    if groups:
        rows = [
            [
                *key,
                *(
                    _cell([each for each in found if each.target == name])
                    for name in result.targets
                ),
            ]
            for key, found in groups.items()
        ]
        console.print_table(("Op", "Type", *result.targets), rows)
        console.print_text("")
    for finding in (each for found in groups.values() for each in found):
        _print_finding(finding)
    for problem in result.repairs:
        console.print_text(f"warning: {problem}\n  rewrite repairs it.")
    for fault in result.warnings:
        console.print_text(f"warning: {fault.node}: {fault.problem}\n  {fault.advice}")
    for name in result.targets:
        found = [each for each in result.findings if each.target == name and not each.runs]
        if not found:
            console.print_text(f"{name}: every node runs.")
        else:
            verb = "mends" if all(each.mended for each in found) else "cannot mend"
            console.print_text(f"{name}: will not run as it is; rewrite {verb} all of it.")


def _cell(findings: "list[Finding]") -> str:
    counts: dict[str, int] = defaultdict(int)
    for each in findings:
        counts["mendable" if each.mended else "not mendable"] += len(each.nodes)
    return ", ".join(f"{count or ''} {state}".strip() for state, count in counts.items()) or "ok"


def _print_finding(finding: "Finding") -> None:
    subject = " on ".join(filter(None, (finding.op, finding.dtype)))
    lines = [f"{'warning: ' * finding.runs}{subject}, for {finding.target}: {finding.cause}"]
    for label, names in (("nodes", finding.nodes), ("from", finding.sources)):
        more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        lines += [f"  {label}: {', '.join(names[:_MOST_NAMES])}{more}"] if names else []
    if finding.obstacle not in (None, finding.cause):
        lines.append(f"  after rewrite: {finding.obstacle}")
    console.print_text("\n".join(lines))

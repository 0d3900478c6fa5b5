"""What will not run on a target, without changing anything."""

import dataclasses
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from opwright.export.checks import ExportWarning, find_warnings
from opwright.models import loading
from opwright.models.flaws import Flaw
from opwright.models.graphs import node_label, op_name
from opwright.models.loading import ModelSource
from opwright.rewrites import targets
from opwright.rewrites.dry_run import Verdict, dry_run
from opwright.rewrites.targets import interface
from opwright.rewrites.targets.objections import Objection

WHOLE_FILE = "(the file)"


@dataclass(frozen=True)
class Finding:
    """The nodes of one op and type to which one target has the same objection."""

    target: str
    op: str
    dtype: str
    cause: str
    runs: bool
    """Whether they run all the same, to a result that is not the one ONNX defines."""
    mended: bool
    """Whether `rewrite` for this target gets rid of the objection."""
    obstacle: str | None
    """Why not, if it does not."""
    nodes: list[str]
    sources: list[str]
    """The lines of the exported program that they came from, where the file says."""


@dataclass(frozen=True)
class Check:
    """True if the model, as it is, runs on every target."""

    targets: list[str]
    findings: list[Finding]
    warnings: list[ExportWarning]
    """Signs that the export itself changed the model's meaning, whatever the target."""
    repairs: list[str]
    """What `rewrite` would repair in the file, although no target is stopped by it."""

    def is_legal_on(self, target: str) -> bool:
        return all(each.runs for each in self.findings if each.target == target)

    @property
    def legal(self) -> bool:
        return all(each.runs for each in self.findings)

    def __bool__(self) -> bool:
        return self.legal

    def as_dict(self) -> dict[str, Any]:
        return {"legal": self.legal, **dataclasses.asdict(self)}


def check(model: ModelSource, target: targets.Names = None) -> Check:
    """List every node that will not run on `target`, which is as for `rewrite`. Nothing is run."""
    runtimes = targets.find(target).runtimes
    loaded, flaws_on_loading = loading.load_with_flaws(model)
    names, findings = [runtime.name for runtime in runtimes], []
    for runtime in runtimes:
        verdicts, flaws = dry_run(loaded, targets.Target((runtime,)))
        flaws = flaws_on_loading + flaws
        findings += [_finding_of(flaw, runtime) for flaw in flaws if flaw.stops(runtime.name)]
        unfit = interface.objections(loaded.graph, targets.Target((runtime,)))
        verdicts += [Verdict(None, "", Objection(cause), cause) for cause in unfit]
        findings += _findings(verdicts, runtime)
    harmless = [flaw.problem for flaw in flaws if not any(map(flaw.stops, names))]
    return Check(names, findings, find_warnings(loaded), harmless)


def _finding_of(flaw: Flaw, runtime: targets.Runtime) -> Finding:
    return Finding(
        runtime.name,
        flaw.op or WHOLE_FILE,
        "",
        flaw.problem,
        runs=False,
        mended=flaw.is_repaired,
        obstacle=None if flaw.is_repaired else flaw.remedy,
        nodes=list(flaw.nodes),
        sources=[],
    )


def _findings(verdicts: list[Verdict], runtime: targets.Runtime) -> list[Finding]:
    groups: dict[tuple[str, str, Objection, str | None], list[ir.Node]] = defaultdict(list)
    for node, dtype, cause, obstacle in verdicts:
        op = WHOLE_FILE if node is None else op_name(node)
        groups[op, dtype, cause, obstacle] += [] if node is None else [node]
    return [
        Finding(
            runtime.name,
            op,
            dtype,
            cause.reason,
            runs=cause.runs,
            mended=obstacle is None,
            obstacle=obstacle,
            nodes=list(map(node_label, nodes)),
            sources=list(dict.fromkeys(filter(None, map(_source_line, nodes)))),
        )
        for (op, dtype, cause, obstacle), nodes in groups.items()
    ]


def _source_line(node: ir.Node) -> str | None:
    """The innermost frame outside torch itself, in the stack of either of its exporters."""
    stack = node.metadata_props.get("pkg.torch.onnx.stack_trace", "")
    frames = re.findall(r'File "([^"\n]+)", line (\d+)', stack)[::-1]
    frames += re.findall(r"(?m)^(.+?\.py)\((\d+)\): ", node.doc_string or "")
    own = [frame for frame in frames if not re.search(r"-packages[/\\]torch[/\\]", frame[0])]
    return ":".join((own or frames)[0]) if frames else None

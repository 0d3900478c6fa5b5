"""What a rewrite did."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from opwright.verification.outcome import TargetRun, Verification


@dataclass(frozen=True)
class Change:
    rule: str
    op: str
    count: int


@dataclass(frozen=True)
class Declined:
    """A rule that nearly applied to a node which is still in the model."""

    rule: str
    node: str
    reason: str


@dataclass(frozen=True)
class Report:
    target: str
    opset: int
    nodes_before: int
    nodes_after: int
    changes: list[Change]
    declined: list[Declined]
    verification: Verification
    illegal: list[str]
    """The nodes that will still not run, which only `allow_partial` lets through."""
    warnings: list[str]
    """The nodes for which the target is known to give a wrong result, or used to."""
    repairs: list[str] = dataclasses.field(default_factory=list)
    """What was wrong with the file itself, and what was done about it."""
    on_targets: list[TargetRun] = dataclasses.field(default_factory=list)
    """For each target, whether the result also ran on its own runtime."""

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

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
class KernelTrial:
    """One op's CUDA kernel, tried in the whole model."""

    op: str
    nodes: int
    is_kept: bool
    verdict: str
    seconds_with: float | None = None
    seconds_without: float | None = None


@dataclass(frozen=True)
class CudaChoice:
    why_not_tried: str | None
    timed_on: str = ""
    """The shapes of the inputs."""
    trials: list[KernelTrial] = dataclasses.field(default_factory=list)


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
    cuda: CudaChoice | None = None
    """What `fuse` found on this machine's GPU, for the target cuda."""

    def as_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

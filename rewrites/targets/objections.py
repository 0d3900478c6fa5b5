"""What a target has against a node."""

import enum
from dataclasses import dataclass


class Severity(enum.Enum):
    UNSUPPORTED = enum.auto()
    """The node does not run there."""
    UNSUPPORTED_RESULT = enum.auto()
    """Its result cannot exist there, so only a rule for the nodes that read it can help."""
    INVALID = enum.auto()
    """The node contradicts ONNX or its own file, so it has no meaning for a rule to keep."""
    WRONG_RESULT = enum.auto()
    """The node runs, but not as ONNX defines it. If no rule mends that, it is only a warning."""
    UNAVOIDABLY_WRONG = enum.auto()
    """The same, and whatever a rule wrote in its place would be as wrong."""


@dataclass(frozen=True)
class Objection:
    reason: str
    severity: Severity = Severity.UNSUPPORTED
    only_rule: str | None = None
    """The one rule that helps, if others would replace the node and keep its fault."""

    @property
    def runs(self) -> bool:
        return self.severity in (Severity.WRONG_RESULT, Severity.UNAVOIDABLY_WRONG)

    @property
    def may_be_lowered(self) -> bool:
        return self.severity in (Severity.UNSUPPORTED, Severity.WRONG_RESULT)


def unsupported(reason: str | None) -> Objection | None:
    return Objection(reason) if reason else None


def invalid(reason: str) -> Objection:
    return Objection(reason, Severity.INVALID)


def wrong_result(reason: str) -> Objection:
    return Objection(reason, Severity.WRONG_RESULT)

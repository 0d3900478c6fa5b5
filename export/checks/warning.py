"""One warning."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExportWarning:
    kind: str
    node: str
    problem: str
    advice: str
    exclude: tuple[str, ...] = ()
    """The names of the nodes to leave unquantized."""

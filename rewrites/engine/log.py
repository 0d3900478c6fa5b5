"""What the driver did, and what it left."""

from collections import Counter
from dataclasses import dataclass, field

import onnx_ir as ir

from opwright.models.flaws import Flaw


@dataclass
class Log:
    changes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """How many nodes were replaced, by rule and op."""
    declined: dict[ir.Node, dict[str, str]] = field(default_factory=dict)
    """Why each rule left a node alone."""
    illegal: dict[ir.Node, str] = field(default_factory=dict)
    """What the target has against each node that no rule could mend."""
    wrong: dict[ir.Node, str] = field(default_factory=dict)
    """The nodes that run there, but not as ONNX defines them, and that no rule could mend."""
    costs: dict[str, list[str]] = field(default_factory=dict)
    """What rules warned of, with a description of each node that they replaced."""
    flaws: list[Flaw] = field(default_factory=list)
    """What was wrong with the file itself."""

    def explanation(self, node: ir.Node) -> str:
        """The objection to a node that remains, and why the rules left it."""
        reasons = [f"{rule}: {why}" for rule, why in self.declined.get(node, {}).items()]
        return "; ".join([self.illegal.get(node) or self.wrong[node], *reasons])

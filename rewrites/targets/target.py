"""What the driver asks of a target."""

from typing import Protocol

import onnx_ir as ir

from opwright.ops.graph.facts import Facts


class Target(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def fuses(self) -> bool:
        """Whether nodes of our ops stay in the model, to run on their kernels."""

    @property
    def opsets(self) -> range: ...

    def objection(self, node: ir.Node, facts: Facts) -> str | None:
        """Why the node will not run there or will give a wrong result. None if it is fine."""

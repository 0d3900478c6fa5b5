"""What the driver asks of a target."""

from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from opwright.graph.facts import Facts
from opwright.ops import catalog
from opwright.rewrites.targets import validity
from opwright.rewrites.targets.objections import Objection


class Runtime(Protocol):
    """One place where a model has to run."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str:
        """The runtime's version, and how we know what it runs."""

    @property
    def opsets(self) -> range: ...

    @property
    def newest_ir_version(self) -> int: ...

    @property
    def runs_our_kernels(self) -> bool: ...

    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        """As `Target.objection`, for a node that is valid ONNX."""


@dataclass(frozen=True)
class Target:
    """A node is legal if it is so on every runtime."""

    runtimes: tuple[Runtime, ...]
    asked_to_fuse: bool = False
    allows_narrowing: bool = False
    """Whether float64 and int64 may be computed in 32 bits where nothing exact runs."""
    allows_partial: bool = False
    """Whether nodes that cannot be made legal may stay, to run on the CPU."""
    ignores_padding: bool = False
    """Whether the padded rows of the outputs are never read."""

    @property
    def name(self) -> str:
        return " and ".join(runtime.name for runtime in self.runtimes)

    @property
    def runs_our_kernels(self) -> bool:
        """Only onnxruntime's CPU provider does."""
        return all(runtime.runs_our_kernels for runtime in self.runtimes)

    @property
    def fuses(self) -> bool:
        """Whether nodes of our ops stay in the model, to run on their kernels."""
        return self.asked_to_fuse and self.runs_our_kernels

    @property
    def opsets(self) -> range:
        spans = [runtime.opsets for runtime in self.runtimes]
        return range(max(span.start for span in spans), min(span.stop for span in spans))

    @property
    def newest_ir_version(self) -> int:
        return min(runtime.newest_ir_version for runtime in self.runtimes)

    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        """Why the node will not run there or will give a wrong result. None if it is fine."""
        op = catalog.find(node.domain, node.op_type)
        if op and op.decompose and not (self.fuses and op.cpu):
            return Objection("it is not standard ONNX")
        if invalid := validity.objection(node, facts):
            return invalid
        objections = filter(None, (runtime.objection(node, facts) for runtime in self.runtimes))
        return min(objections, key=lambda objection: objection.runs, default=None)

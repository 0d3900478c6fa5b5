"""What the driver asks of a target."""

import functools
import sys
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from opwright.graph.facts import Facts, shape_of
from opwright.ops import catalog
from opwright.ops.record import Op
from opwright.rewrites.targets import overflowing_masks, validity
from opwright.rewrites.targets.adapter import Adapter
from opwright.rewrites.targets.objections import Objection, Severity

CPU, CUDA = "cpu", "cuda"
_ANY_RANK = sys.maxsize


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
    def highest_rank(self) -> int | None: ...

    @property
    def runs_our_kernels(self) -> bool: ...

    @property
    def needs_static_shapes(self) -> bool: ...

    @property
    def interface_types(self) -> frozenset[str] | None:
        """The types that a model's inputs and outputs may have."""

    @property
    def adapter(self) -> Adapter | None: ...

    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        """As `Target.objection`, for a node that is valid ONNX."""


@dataclass(frozen=True)
class Target:
    """A node is legal if it is so on every runtime."""

    runtimes: tuple[Runtime, ...]
    asked_to_fuse: bool = False
    allows_narrowing: bool = False
    """Whether float64 and int64 may be computed in 32 bits where nothing exact runs."""
    allows_16_bits: bool = False
    """Whether kernels may round float32 operands to 16 bits."""
    allows_partial: bool = False
    """Whether nodes that cannot be made legal may stay, to run on the CPU."""
    ignores_padding: bool = False
    """Whether the padded rows of the outputs are never read."""
    cuda_ops: frozenset[Op] = frozenset()
    """The ops whose CUDA kernels have been chosen, or are on trial."""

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
        return self.asked_to_fuse and (self.runs_our_kernels or bool(self.cuda_ops))

    @property
    def may_fuse_on_cuda(self) -> bool:
        """Whether it is the CUDA provider, alone or beside the CPU's."""
        others = [each.adapter for each in self.runtimes if not each.runs_our_kernels]
        return self.asked_to_fuse and {each and each.name for each in others} == {CUDA}

    @property
    def needs_static_shapes(self) -> bool:
        return any(runtime.needs_static_shapes for runtime in self.runtimes)

    @property
    def computes_in_float16(self) -> bool:
        return any(each.adapter and each.adapter.computes_in_float16 for each in self.runtimes)

    @property
    def opsets(self) -> range:
        spans = [runtime.opsets for runtime in self.runtimes]
        return range(max(span.start for span in spans), min(span.stop for span in spans))

    @property
    def newest_ir_version(self) -> int:
        return min(runtime.newest_ir_version for runtime in self.runtimes)

    @functools.cached_property
    def highest_rank(self) -> int:
        return min(runtime.highest_rank or _ANY_RANK for runtime in self.runtimes)

    def finish(self, model: ir.Model) -> None:
        for runtime in self.runtimes:
            if runtime.adapter and runtime.adapter.finish and not runtime.runs_our_kernels:
                runtime.adapter.finish(model)

    def is_above_highest_rank(self, value: ir.Value | None) -> bool:
        return value is not None and len(shape_of(value) or ()) > self.highest_rank

    def objection(self, node: ir.Node, facts: Facts) -> Objection | None:
        """Why the node will not run there or will give a wrong result. None if it is fine."""
        op = catalog.find(node.domain, node.op_type)
        if op in self.cuda_ops:
            return None
        if op and op.decompose and not (self.fuses and op.cpu and not self.cuda_ops):
            return Objection("it is not standard ONNX")
        if invalid := validity.objection(node, facts):
            return invalid
        objections = [runtime.objection(node, facts) for runtime in self.runtimes]
        objections += (self._objection_to_ranks(node), self._objection_to_mask(node))
        return min(filter(None, objections), key=lambda objection: objection.runs, default=None)

    def _objection_to_mask(self, node: ir.Node) -> Objection | None:
        if node.op_type not in overflowing_masks.SOFTMAX_OPS or self.name == CPU:
            return None
        overflows = overflowing_masks.overflowed_nodes(node)
        return overflowing_masks.OBJECTION if overflows else None

    def _objection_to_ranks(self, node: ir.Node) -> Objection | None:
        if self.highest_rank == _ANY_RANK or node.op_type == "Constant":
            return None
        if not any(map(self.is_above_highest_rank, (*node.inputs, *node.outputs))):
            return None
        reason = f"{self.name} takes no tensor of rank over {self.highest_rank}"
        is_inside = any(map(self.is_above_highest_rank, node.outputs))
        return Objection(reason, Severity.UNSUPPORTED_RESULT if is_inside else Severity.UNSUPPORTED)

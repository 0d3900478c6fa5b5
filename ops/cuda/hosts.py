"""Marking an op's host function: how it runs, and which inputs it reads itself."""

from collections.abc import Callable
from typing import TypeVar

from opwright.ops.kernel import jit
from opwright.ops.record import Op

Function = TypeVar("Function", bound=Callable[..., None])


def compiled(function: Function) -> Function:
    """Compile a host function as CPU kernels are, so that a run needs no Python."""
    function.__dict__["is_compiled"] = True
    return jit(function)


def is_compiled(op: Op) -> bool:
    return hasattr(op.cuda_kernel(), "is_compiled")


def reads_on_host(*names: str) -> Callable[[Function], Function]:
    """Keep these inputs, which decide shapes, in the CPU's memory for a host function to read."""

    def mark(function: Function) -> Function:
        function.__dict__["host_inputs"] = names
        return function

    return mark


def host_inputs(op: Op) -> set[str]:
    marked = set(getattr(op.cuda_kernel(), "host_inputs", ()))
    if unknown := marked - {operand.name for operand in op.inputs}:
        raise ValueError(f"`reads_on_host` names {min(unknown)}, which is no input of {op.name}")
    return marked | {operand.name for operand in op.inputs if operand.is_scalar}

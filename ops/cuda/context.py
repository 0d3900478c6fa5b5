"""What a kernel's host function sees: buffers, and a context that allocates and launches."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from opwright.models.dtypes import Array, DType
from opwright.ops.record import Op
from opwright.ops.shapes import require

Function = TypeVar("Function", bound=Callable[..., None])

_MOST_PROGRAMS = 2**31 - 1


@dataclass(frozen=True)
class Buffer:
    """A contiguous tensor in the device's memory."""

    address: int
    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def bits(self) -> "Buffer":
        """The same memory as unsigned integers, so that one kernel serves each width."""
        return Buffer(self.address, self.shape, np.dtype(f"u{self.dtype.itemsize}"))

    def __getitem__(self, rest: slice) -> "Buffer":
        """`buffer[start:]`, of the flat elements."""
        return Buffer(self.element(rest.start).address, (self.size - rest.start,), self.dtype)

    def element(self, index: int) -> "Buffer":
        return Buffer(self.address + index * self.dtype.itemsize, (), self.dtype)


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    constants: Mapping[str, Any]
    warps: int


class Backend(Protocol):
    """Carries out launches, in order."""

    def launch(self, launch: Launch) -> None: ...

    def read(self, buffer: Buffer) -> Array: ...


class Context(abc.ABC):
    """One run of one node. Subclasses say where memory comes from."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    @abc.abstractmethod
    def output(self, index: int, shape: Sequence[Any]) -> Buffer:
        """Allocate an output, of the dtype that the op declares."""

    @abc.abstractmethod
    def scratch(self, count: int, dtype: DType) -> Buffer:
        """Uninitialised memory for the launches of this run."""

    def launch(
        self, kernel: Any, programs: int, *arguments: Any, warps: int = 4, **constants: Any
    ) -> None:
        """Queue `programs` instances of a `triton.jit` function, along one axis.

        A Buffer becomes a pointer, an int an int64 and a float a float32. NumPy scalars keep their
        type, and tuples may hold any of these. None, bools and keywords are compiled in.
        """
        require(programs <= _MOST_PROGRAMS, "cannot launch {} programs", programs)
        if programs:
            self._backend.launch(Launch(kernel, int(programs), arguments, constants, warps))

    def read(self, buffer: Buffer) -> Array:
        """Wait for the device and copy to the host, which rules out CUDA graph capture."""
        return self._backend.read(buffer)


def reads_on_host(*names: str) -> Callable[[Function], Function]:
    """Have these inputs, which decide shapes, passed to a host function as NumPy arrays."""

    def mark(function: Function) -> Function:
        function.__dict__["host_inputs"] = names
        return function

    return mark


def host_inputs(op: Op) -> set[str]:
    marked = set(getattr(op.cuda_kernel(), "host_inputs", ()))
    if unknown := marked - {operand.name for operand in op.inputs}:
        raise ValueError(f"`reads_on_host` names {min(unknown)}, which is no input of {op.name}")
    return marked | {operand.name for operand in op.inputs if operand.is_scalar}


def run_kernel(
    op: Op, ctx: Context, inputs: Sequence[Buffer | Array | None], keywords: Mapping[str, Any]
) -> None:
    arguments: list[Any] = []
    for operand, given in zip(op.inputs, inputs, strict=True):
        if operand.is_scalar and isinstance(given, np.ndarray):
            require(given.ndim == 0, operand.rank_complaint, given.ndim)
            arguments.append(given[()])
        else:
            arguments.append(given)
    kernel = op.cuda_kernel()
    assert kernel is not None
    with np.errstate(all="ignore"):
        kernel(ctx, *arguments, *(value for _, value in op.kernel_attributes(keywords)))

"""What a host function in plain Python sees: buffers, and a context that allocates and launches."""

import abc
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opwright.models.dtypes import Array, DType
from opwright.ops.cuda.compilation import ALIGNMENT, Path, Variant, type_name, variant_of
from opwright.ops.cuda.python_stream import Stream
from opwright.ops.machine.cuda_driver import MOST_PROGRAMS
from opwright.ops.record import Op
from opwright.ops.shapes import require


@dataclass(frozen=True)
class Buffer:
    """A contiguous tensor in the device's memory."""

    address: int
    shape: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Context(abc.ABC):
    """One run of one node. Subclasses say where memory comes from."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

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
        require(programs <= MOST_PROGRAMS, "cannot launch {} programs", programs)
        if programs:
            self._stream.launch(int(programs), *_specialize(kernel, arguments, constants, warps))

    def read(self, buffer: Buffer) -> Array:
        """Wait for the device and copy to the host, which rules out CUDA graph capture."""
        return self._stream.read(buffer.address, buffer.shape, buffer.dtype)


def _specialize(
    kernel: Any, arguments: Sequence[Any], keywords: Mapping[str, Any], warps: int
) -> tuple[Variant, list[np.generic]]:
    """The variant that a launch needs, and the parameters to run it with."""
    constants: list[tuple[Path, Any]] = []
    aligned: list[Path] = []
    parameters: list[np.generic] = []

    def describe(path: Path, given: Any) -> Any:
        if given is None or isinstance(given, bool | np.bool_):
            constants.append((path, None if given is None else bool(given)))
            return "constexpr"
        if isinstance(given, tuple):
            items = [describe((*path, index), item) for index, item in enumerate(given)]
            return getattr(given, "_make", tuple)(items)
        number = _parameter(given)
        parameters.append(number)
        if number.dtype == np.int64 and int(number) % ALIGNMENT == 0:
            aligned.append(path)
        return "*" * isinstance(given, Buffer) + type_name(getattr(given, "dtype", number.dtype))

    types = [describe((index,), given) for index, given in enumerate(arguments)]
    return variant_of(kernel, types, constants, keywords, aligned, warps), parameters


def _parameter(given: Any) -> Any:
    if isinstance(given, np.generic):
        return given
    if isinstance(given, Buffer):
        return np.int64(given.address)
    if isinstance(given, int | float):
        return np.int64(given) if isinstance(given, int) else np.float32(given)
    raise TypeError(f"cannot pass a {type(given).__name__} to a Triton kernel")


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

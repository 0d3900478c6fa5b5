"""Turning captured calls into our ops. A subclass for each exporter writes the nodes."""

import abc
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from opwright.export.hooks.pytorch import calls
from opwright.export.hooks.pytorch.calls import Fill, Split
from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.rewrites.recognize.aten.masked_fill import convert_scalar

NUMPY_TYPES: dict[torch.dtype, DType] = {
    getattr(torch, dtype.name): dtype for dtype in dtypes.NUMBERS_AND_BOOL
}


@dataclass(frozen=True)
class Cuts:
    operand: torch.Tensor
    """The second input of TensorSplit."""
    indices: list[Any]
    sizes: list[Any] | None = None
    """Of the pieces, where a formula is simpler than slicing by `indices`."""


class Capture(TorchFunctionMode, abc.ABC):  # type: ignore[misc]
    """Active for one call of the module's `forward`.

    An op's outputs share no memory with its input. So a module that writes to a tensor that it
    has split gets slices, with the same bounds, if `keeps_views` is set.
    """

    def __init__(self, keeps_views: bool) -> None:
        super().__init__()
        self._keeps_views = keeps_views

    def __torch_function__(
        self,
        function: calls.Function,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if calls.reads_data(function):
            return self.call(torch.Tensor.detach, args[0])
        fill = calls.as_fill(function, args, kwargs)
        if fill and (fill.x.dtype in NUMPY_TYPES or fill.x.is_quantized):
            filled = self.masked_fill(fill)
            return self.overwrite(fill.x, filled) if fill.in_place else filled
        split = calls.as_split(function, args, kwargs)
        if split and split.x.dtype in NUMPY_TYPES and (cuts := self.cuts_of(split)) is not None:
            if self._keeps_views:
                return self._slices(split, cuts)
            return tuple(self.tensor_split(split, cuts))
        return self.call(function, *args, **kwargs)

    def call(self, function: calls.Function, /, *args: Any, **kwargs: Any) -> Any:
        """A call that is left to the exporter."""
        return function(*args, **kwargs)

    def finish(self, outputs: Any) -> Any:
        """The module's outputs, as the exporter should see them."""
        return outputs

    @abc.abstractmethod
    def masked_fill(self, fill: Fill) -> torch.Tensor: ...

    @abc.abstractmethod
    def overwrite(self, tensor: torch.Tensor, contents: torch.Tensor) -> torch.Tensor: ...

    @abc.abstractmethod
    def tensor_split(self, split: Split, cuts: Cuts) -> Sequence[torch.Tensor]: ...

    @abc.abstractmethod
    def piece_count(self, split: Split) -> int | None:
        """How many pieces split, chunk or unbind gives on the example. None leaves it alone."""

    @abc.abstractmethod
    def number(self, tensor: torch.Tensor) -> Any:
        """A tensor of one integer, in the form that the exporter traces sizes in."""

    def cuts_of(self, split: Split) -> Cuts | None:
        given, length = split.cuts, split.x.shape[split.axis]
        if split.count_follows_length:
            if (count := self.piece_count(split)) is None:
                return None
            step = given if split.name == "split" else (length + given - 1) // given
            # TensorSplit fails at run time if this range has another length than it has now.
            indices = torch.arange(0, length, step)[1:]
            return Cuts(indices, [step * piece for piece in range(1, count)])
        if split.name == "split":
            return None
        if isinstance(given, torch.Tensor) and given.dim() == 1:
            return Cuts(given, [self.number(given[i]) for i in range(len(given))])
        if isinstance(given, Sequence):
            indices = [self.number(i) if isinstance(i, torch.Tensor) else i for i in given]
            return Cuts(_vector(given), indices)
        count = int(given)
        sizes = [(length + count - 1 - piece) // count for piece in range(count)]
        return Cuts(scalar(given, torch.int64), [*itertools.accumulate(sizes[:-1])], sizes)

    def _slices(self, split: Split, cuts: Cuts) -> tuple[torch.Tensor, ...]:
        before = (slice(None),) * split.axis
        return tuple(
            self.call(torch.Tensor.__getitem__, split.x, (*before, slice(*bounds)))
            for bounds in itertools.pairwise([0, *cuts.indices, None])
        )


def _vector(numbers: Sequence[Any]) -> torch.Tensor:
    if all(isinstance(number, int) for number in numbers):
        return torch.tensor(numbers, dtype=torch.int64)
    return torch.stack([scalar(number, torch.int64) for number in numbers])


def scalar(value: Any, dtype: torch.dtype) -> torch.Tensor:
    """Both exporters round a Python number to float32, but keep a tensor's bits."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return torch.scalar_tensor(value, dtype=dtype)
    return torch.tensor(convert_scalar(np.array(value), NUMPY_TYPES[dtype]).item(), dtype=dtype)

"""The calls that are captured, with their arguments in one form."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Function = Callable[..., Any]

_SPLIT_NAMES = ("tensor_split", "hsplit", "vsplit", "dsplit", "split", "chunk", "unbind")
_SPLITS = {getattr(owner, name): name for owner in (torch, torch.Tensor) for name in _SPLIT_NAMES}
_FILLS = (torch.masked_fill, torch.Tensor.masked_fill, torch.Tensor.masked_fill_)
_OPERAND_KEYWORDS = ("input", "tensor", "dim", "axis")


@dataclass(frozen=True)
class Split:
    name: str
    x: torch.Tensor
    cuts: Any
    """A count, indices or a piece's size, as the function takes them."""
    axis: int

    @property
    def count_follows_length(self) -> bool:
        is_listed = isinstance(self.cuts, Sequence)
        return self.name in ("chunk", "unbind") or (self.name == "split" and not is_listed)


@dataclass(frozen=True)
class Fill:
    x: torch.Tensor
    mask: torch.Tensor
    value: Any
    in_place: bool


def as_split(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Split | None:
    if (name := _SPLITS.get(function)) is None:
        return None
    x, *rest = args or [kwargs.get("input", kwargs.get("tensor"))]
    # PyTorch has five different keyword names for the argument that says where to split.
    rest += [value for key, value in kwargs.items() if key not in _OPERAND_KEYWORDS]
    cuts = None if name == "unbind" else rest.pop(0)
    if name in ("hsplit", "vsplit", "dsplit") and len(rest) > 0:  # x.hsplit(1, 4)
        cuts, rest = [cuts, *rest], []
    implied = {"hsplit": min(1, x.dim() - 1), "dsplit": 2}.get(name, 0)
    axis = rest[0] if rest else kwargs.get("dim", kwargs.get("axis", implied))
    return Split(name, x, cuts, int(axis) % max(x.dim(), 1))


def as_fill(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Fill | None:
    if function not in _FILLS:
        return None
    given = dict(zip(("input", "mask", "value"), args, strict=False)) | dict(kwargs)
    return Fill(given["input"], given["mask"], given["value"], function is _FILLS[-1])


def reads_data(function: Function) -> bool:
    """Whether this is `tensor.data`, an alias of which the exporters lose track."""
    return getattr(function, "__self__", None) is torch.Tensor.data

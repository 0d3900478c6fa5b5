"""Writes through views, which TorchScript's tracer leaves out of the graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class _View:
    parent: torch.Tensor
    replay: Callable[[torch.Tensor], torch.Tensor]
    """Takes the same view of another tensor."""


class Views:
    """Remembers how each view was taken, so that a write can become a new value of its base."""

    def __init__(self) -> None:
        # Tensors hash by identity.
        self._views: dict[torch.Tensor, _View] = {}
        self._successors: dict[torch.Tensor, torch.Tensor] = {}

    def current(self, tree: Any) -> Any:
        """`tree` with the latest value of each tensor in it."""
        return pytree.tree_map_only(torch.Tensor, self._latest, tree) if self._successors else tree

    def note(
        self, source: torch.Tensor, result: Any, repeat: Callable[[torch.Tensor], Any]
    ) -> None:
        """`repeat(source)` gave `result`, which may be a view of `source` or several."""
        pieces = result if isinstance(result, tuple | list) else [result]
        for index, piece in enumerate(pieces):
            is_new = isinstance(piece, torch.Tensor) and piece is not source
            if is_new and torch._C._is_alias_of(piece, source) and piece not in self._views:

                def replay(other: torch.Tensor, index: int = index) -> torch.Tensor:
                    return repeat(other)[index] if pieces is result else repeat(other)

                self._views[piece] = _View(source, replay)

    def write(self, tensor: torch.Tensor, contents: torch.Tensor) -> torch.Tensor:
        base = tensor
        steps: list[Callable[[torch.Tensor], torch.Tensor]] = []
        while view := self._views.get(base):
            base = view.parent
            steps.insert(0, view.replay)
        if steps:
            # Taking the same view of the base's indices shows where each element lies in the base.
            positions = torch.arange(base.numel()).reshape(base.shape)
            for step in steps:
                positions = step(positions)
            flat = base.reshape(-1).scatter(0, positions.reshape(-1), contents.reshape(-1))
            contents = flat.reshape(base.shape)
        self._successors[base] = contents
        return self._latest(tensor)

    def _latest(self, tensor: torch.Tensor) -> torch.Tensor:
        while tensor in self._successors:
            tensor = self._successors[tensor]
        view = self._views.get(tensor)
        if view is None or (parent := self._latest(view.parent)) is view.parent:
            return tensor
        latest = self._successors[tensor] = view.replay(parent)
        self._views[latest] = _View(parent, view.replay)
        return latest

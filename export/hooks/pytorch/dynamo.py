"""Capture under `torch.export`, the default exporter."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from opwright.export.hooks.pytorch.calls import Fill, Split
from opwright.export.hooks.pytorch.capture import Capture, Cuts, scalar
from opwright.export.hooks.pytorch.split_record import varying_count
from opwright.models.errors import IllegalModelError
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.record import DOMAIN_VERSION


class DynamoCapture(Capture):
    def masked_fill(self, fill: Fill) -> torch.Tensor:
        if fill.x.is_quantized:
            raise IllegalModelError("torch.export has no quantized tensors; pass dynamo=False")
        return torch.onnx.ops.symbolic(
            MASKED_FILL.qualified_name,
            (fill.x, fill.mask, scalar(fill.value, fill.x.dtype)),
            dtype=fill.x.dtype,
            shape=torch.broadcast_shapes(fill.x.shape, fill.mask.shape),
            version=DOMAIN_VERSION,
        )

    def overwrite(self, tensor: torch.Tensor, contents: torch.Tensor) -> torch.Tensor:
        return tensor.copy_(contents)

    def tensor_split(self, split: Split, cuts: Cuts) -> Sequence[torch.Tensor]:
        shape, axis = split.x.shape, split.axis
        sizes = cuts.sizes or _slice_sizes(cuts.indices, shape[axis])
        pieces: Sequence[torch.Tensor] = torch.onnx.ops.symbolic_multi_out(
            TENSOR_SPLIT.qualified_name,
            (split.x, cuts.operand),
            {"axis": axis},
            dtypes=[split.x.dtype] * len(sizes),
            shapes=[(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes],
            version=DOMAIN_VERSION,
        )
        return pieces

    def cuts_of(self, split: Split) -> Cuts | None:
        if isinstance(split.cuts, torch.Tensor) and split.cuts.dim() == 0:
            raise varying_count(split.name, "takes its number of pieces from a tensor")
        return super().cuts_of(split)

    def piece_count(self, split: Split) -> int | None:
        length = split.x.shape[split.axis]
        if isinstance(length, int) or None in (_hint(length), _hint(split.cuts or 1)):
            return None
        if split.name == "unbind":
            raise varying_count("unbind", "gives a piece for each place along a dynamic axis")
        stand_in = torch.empty(_hint(length))
        return len(getattr(stand_in, split.name)(_hint(split.cuts)))

    def number(self, tensor: torch.Tensor) -> Any:
        return tensor.item()


def _hint(size: Any) -> int | None:
    """The example's value of a size. Unlike `int`, this does not make the size static."""
    hint: int | None = size.node.hint if isinstance(size, torch.SymInt) else size
    return hint


def _slice_sizes(indices: Sequence[Any], length: Any) -> list[Any]:
    def position(index: Any) -> Any:
        if has_free_unbacked_symbols(index):  # its sign is in the data
            is_negative = torch.sym_min(torch.sym_max(-index, 0), 1)
            return torch.sym_min(torch.sym_max(index + is_negative * length, 0), length)
        return torch.sym_max(index + length, 0) if index < 0 else torch.sym_min(index, length)

    edges = [0, *map(position, indices), length]
    return [torch.sym_max(stop - start, 0) for start, stop in itertools.pairwise(edges)]

"""What an eager run shows about a module's splits."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from opwright.export.hooks.pytorch import calls
from opwright.models.errors import IllegalModelError


class SplitRecord(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._counts: list[tuple[str, int, int]] = []

    def __torch_function__(
        self,
        function: calls.Function,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if calls.reads_data(function):
            return args[0].detach()  # unlike .data, it keeps the version counter
        result = function(*args, **kwargs or {})
        if split := calls.as_split(function, args, kwargs or {}):
            if not split.x.is_inference():
                self._versions.append((split.x, split.x._version))
            self._counts.append((split.name, split.x.shape[split.axis], len(result)))
        return result

    @property
    def writes_after_split(self) -> bool:
        """Whether a tensor changed in place after it was split, which its pieces would share."""
        return any(tensor._version != version for tensor, version in self._versions)

    def require_counts_of(self, example: "SplitRecord") -> None:
        for (name, length, count), (other_name, other_length, other_count) in zip(
            example._counts, self._counts, strict=False
        ):
            if name == other_name and count != other_count:
                raise varying_count(
                    name,
                    f"gives {count} pieces at length {length} and {other_count} at {other_length}",
                )


def varying_count(name: str, evidence: str) -> IllegalModelError:
    return IllegalModelError(
        f"torch.{name} {evidence}, and an exported graph has a fixed number of outputs. "
        "Use torch.tensor_split, whose number of pieces is fixed, or make that axis static"
    )

"""Memory for a `DirectNode`."""

from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.models.errors import RunError

_RUBBISH = 0xFD  # as a float of any width, it is NaN or huge
_ALIGNMENT = 256


def _bytes_of(data: Array) -> Array:
    return np.frombuffer(data.tobytes(), np.uint8)


class GuardedMemory:
    """The host's memory. Blocks start as rubbish, and have margins that show a stray write.

    `shift` moves each block off its alignment, as a slice of a user's tensor may be.
    """

    margin = _ALIGNMENT

    def __init__(self, shift: int = 0) -> None:
        self._shift = shift
        self._blocks: dict[int, Any] = {}

    def _new_block(self, size: int) -> tuple[Any, int]:
        spare = np.full(size + _ALIGNMENT, _RUBBISH, np.uint8)
        block = spare[-spare.ctypes.data % _ALIGNMENT :][:size]
        return block, block.ctypes.data

    def _to_device(self, data: Array) -> Any:
        return data

    def _to_host(self, block: Any) -> Array:
        return np.asarray(block)

    def _place(self, size: int, shift: int) -> int:
        block, address = self._new_block(shift + size + 2 * self.margin)
        self._blocks[address + shift + self.margin] = block[shift:]
        return address + shift + self.margin

    def allocate(self, size: int) -> int:
        return self._place(size, self._shift)

    def scratch(self, size: int) -> int:
        return self._place(size, 0)

    def upload(self, data: Array) -> int:
        address = self.allocate(data.nbytes)
        self._blocks[address][self.margin :][: data.nbytes] = self._to_device(_bytes_of(data))
        return address

    def download(self, address: int, size: int) -> bytes:
        for block in self._blocks.values():
            margins = block[: self.margin], block[len(block) - self.margin :]
            if not all(bool((each == _RUBBISH).all()) for each in margins):
                raise RunError("a kernel wrote outside its buffers")
        return self._to_host(self._blocks[address][self.margin :][:size]).tobytes()


class TorchMemory(GuardedMemory):
    """The same on the GPU."""

    def _new_block(self, size: int) -> tuple[Any, int]:
        import torch

        block = torch.full((size,), _RUBBISH, dtype=torch.uint8, device="cuda")
        return block, block.data_ptr()

    def _to_device(self, data: Array) -> Any:
        import torch

        return torch.from_numpy(data.copy())

    def _to_host(self, block: Any) -> Array:
        return np.asarray(block.cpu())


class ExactMemory(TorchMemory):
    """With no margins and PyTorch's cache turned off, compute-sanitizer sees a stray read too."""

    margin = 0


class UnguardedMemory(ExactMemory):
    """For timing, where nothing but the kernel may run."""

    def _new_block(self, size: int) -> tuple[Any, int]:
        import torch

        block = torch.empty(size, dtype=torch.uint8, device="cuda")
        return block, block.data_ptr()

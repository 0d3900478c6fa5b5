"""Which compiled form of a kernel a node needs."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.ops.record import Binding, Op, Operand

# Numba has no 16-bit floats on the CPU. `simd.load` and `simd.store` convert these records.
_HALF_FLOATS: dict[DType, DType] = {
    dtype: np.dtype([(dtype.name, np.uint16)]) for dtype in (dtypes.FLOAT16, dtypes.BFLOAT16)
}


def stored_as(storage: DType) -> DType:
    """The dtype that a kernel's array stands for."""
    return next((dtype for dtype, record in _HALF_FLOATS.items() if record == storage), storage)


class Variant(NamedTuple):
    """All that is settled when a kernel is compiled."""

    inputs: tuple[tuple[DType | None, str | None], ...]
    """The dtype, or None if absent, and for a scalar the complaint about any other rank."""
    attributes: tuple[tuple[str, str], ...]
    """The kind, and a string's text."""
    cards: tuple[int, ...] = ()
    """For an op's CUDA kernel, the compute capabilities. Its CPU kernel has none."""

    @classmethod
    def of(
        cls,
        op: Op,
        binding: Binding,
        present: tuple[bool, ...],
        keywords: Mapping[str, Any],
        cards: tuple[int, ...] = (),
    ) -> "Variant":
        def storage(operand: Operand) -> DType:
            dtype = operand.dtype(binding)
            if op.moves_bits and isinstance(operand.type, str):
                return np.dtype(f"u{dtype.itemsize}")
            return _HALF_FLOATS.get(dtype, dtype)

        return cls(
            tuple(
                (storage(each) if given else None, each.rank_complaint if each.is_scalar else None)
                for each, given in zip(op.inputs, present, strict=True)
            ),
            tuple(
                (kind, value if kind == "str" else "")
                for kind, value in op.kernel_attributes(keywords)
            ),
            cards,
        )

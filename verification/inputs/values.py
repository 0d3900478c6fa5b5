"""Filling a model's inputs, once their shapes are chosen."""

import enum
import math
from collections.abc import Mapping, Set
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.dtypes import Array, Data, DType
from opwright.models.errors import InputError
from opwright.models.graphs import element_type
from opwright.models.inputs import random_array
from opwright.verification.inputs import roles

LARGEST_GENERATED_INPUT = 1 << 28

# Sparse indices must lie inside a shape that is an input too, so here shapes take a higher range.
_INSIDE_SHAPES, _SHAPE_SIZES = (0, 4), (4, 8)
# Nothing says which integers a model accepts, so narrower ranges are tried in turn.
INTEGER_RANGES = (None, _INSIDE_SHAPES, (0, 2), (1, 2), (0, 1))
# By the size of the type: enough for exp to overflow it, but not a sum of squares.
_LARGE = {2: 16, 4: 100, 8: 1000}
# Vocabularies keep their special tokens at the start or at the end.
_FIRST_TOKENS, _LAST_TOKENS = 128, 4
_SEQLENS_K, _TOTAL_SEQUENCE_LENGTH = 5, 6


class Floats(enum.Enum):
    NORMAL = enum.auto()
    LARGE = enum.auto()
    BELOW_ONE = enum.auto()
    ABOVE_ONE = enum.auto()
    LARGE_AND_POSITIVE = enum.auto()
    NEGATIVE = enum.auto()


class Masks(enum.Enum):
    SCATTERED = enum.auto()
    PADDED_RIGHT = enum.auto()
    PADDED_LEFT = enum.auto()
    FULL = enum.auto()


@dataclass
class Filler:
    seed: int
    floats: Floats
    masks: Masks
    integer_range: tuple[int, int] | None
    kept_small: Set[ir.Value]
    rows_to_visit: Mapping[ir.Value, Array]
    total_length: int | None
    """Of a decoder's cache and its new tokens."""

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(self.seed)

    def fill(self, value: ir.Value, shape: tuple[int, ...]) -> Data:
        dtype = element_type(value)
        if dtype is None:
            raise InputError(f"the input {value.name!r} is not a tensor of a known type")
        if math.prod(shape) > LARGEST_GENERATED_INPUT:
            raise InputError(f"the input {value.name!r} is too large to generate: {list(shape)}")
        if isinstance(value.type, ir.SequenceType):
            return [random_array(self._random, shape, dtype) for _ in range(3)]
        if roles.is_mask(value):
            return self._mask(shape).astype(dtype)
        if dtype in dtypes.INTEGERS:
            return np.asarray(self._integers(value, shape, dtype)).astype(dtype)
        if dtype in dtypes.FLOATS:
            return np.asarray(self._floats(value, shape, dtype)).astype(dtype, copy=False)
        return random_array(self._random, shape, dtype)

    def _floats(self, value: ir.Value, shape: tuple[int, ...], dtype: DType) -> Array:
        normal = random_array(self._random, shape, dtype)
        large = 1 if value in self.kept_small else _LARGE[dtype.itemsize]
        match self.floats:
            case Floats.NORMAL:
                return normal
            case Floats.LARGE:
                return normal * large
            case Floats.BELOW_ONE:
                return np.asarray(self._random.uniform(0.05, 0.95, shape))
            case Floats.ABOVE_ONE:
                return np.asarray(np.abs(normal) + 1)
            case Floats.LARGE_AND_POSITIVE:
                return np.asarray(np.abs(normal) * large**1.5)
            case Floats.NEGATIVE:
                return np.asarray(-np.abs(normal))

    def _mask(self, shape: tuple[int, ...]) -> Array:
        if math.prod(shape) <= 1:  # often a switch, so each side gets its turn
            return np.full(
                shape, self.seed % 2 == 0 or (self.masks is Masks.FULL and bool(shape[1:]))
            )
        if self.masks is Masks.FULL:
            return np.ones(shape, bool)
        if self.masks is not Masks.SCATTERED and shape[-1] > 1:
            kept = np.arange(shape[-1]) < self._random.integers(1, shape[-1], (*shape[:-1], 1))
            return np.asarray(kept if self.masks is Masks.PADDED_RIGHT else kept[..., ::-1].copy())
        mask = self._random.random(shape) < 0.5
        rows = mask.reshape(-1, shape[-1])
        if len(rows) >= 4:  # a row with nothing left is a special case of every attention kernel
            rows[1], rows[2] = False, True
        mask.flat[0], mask.flat[-1] = True, False
        return mask

    def _integers(self, value: ir.Value, shape: tuple[int, ...], dtype: DType) -> Array:
        positions = roles.positions_in_group_query_attention(value)
        if self.total_length and positions & {_SEQLENS_K, _TOTAL_SEQUENCE_LENGTH}:
            return np.full(shape, self.total_length - (_SEQLENS_K in positions))
        if self.integer_range == _INSIDE_SHAPES and "shape" in (value.name or "").lower():
            return np.asarray(self._random.integers(*_SHAPE_SIZES, shape))
        if self.integer_range:
            return np.asarray(self._random.integers(*self.integer_range, shape))
        if rows := min((each.rows for each in roles.look_ups(value)), default=0):
            return self._indices(rows, shape, self.rows_to_visit.get(value, np.zeros(0, np.int64)))
        if dtype.itemsize >= 4 and len(shape) <= 1:  # likely counts or positions
            return np.asarray(self._random.integers(1, 6, shape))
        limits = np.iinfo(dtype)
        return np.asarray(
            self._random.integers(max(limits.min, -128), min(limits.max, 255) + 1, shape)
        )

    def _indices(self, rows: int, shape: tuple[int, ...], to_visit: Array) -> Array:
        """Up to half of them name the rows to visit, and the table's first and last ones."""
        indices = np.asarray(self._random.integers(0, rows, shape))
        edges = np.arange(-_LAST_TOKENS, _FIRST_TOKENS)[:rows]
        chosen = np.concatenate([self._random.permutation(to_visit), edges]) % rows
        chosen = chosen[: max(indices.size // 2, min(to_visit.size, indices.size, 1))]
        indices.flat[self._random.choice(indices.size, chosen.size, replace=False)] = chosen
        return indices

"""Strict comparison of results: count, then dtype, then shape, then values."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array, Data, DType

# Room for sums taken in another order, and no more.
TOLERANCES = {
    dtypes.FLOAT64: 1e-9,
    dtypes.FLOAT32: 1e-4,
    dtypes.FLOAT16: 1e-2,
    dtypes.BFLOAT16: 4e-2,
}
# One last bit. The usual tolerances of these types would hide an error of 1% in every step.
_ONE_STEP_TOLERANCES = {dtypes.FLOAT16: 2**-10, dtypes.BFLOAT16: 2**-7}
# For kernels that multiply in 16 bits. Their errors add up over many layers, so the tight bound is
# on the whole output, as a relative RMS.
_ROUNDED_TOLERANCE, _ROUNDED_RMS = 4e-2, 5e-3
_LAST_BIT = 2**-23
_SCALE_SAMPLE_SIZE = 1 << 16
# Below this share of the tensor's typical value, a column is as good as zero.
_SMALLEST_COLUMN_SCALE = 1e-4


@dataclass(frozen=True)
class Tolerance:
    """How far a float may be off, relative to its expected value plus the typical one."""

    given: float | None = None
    """For every float type. By default each has its own."""
    by_column: bool = False
    """Whether a column of small values, such as scores beside boxes, is held to its own scale."""
    narrowed: bool = False
    """Whether float64 was allowed to be computed as float32."""
    rounded_to_16_bits: bool = False
    """Whether kernels were allowed to round float32 operands to 16 bits."""
    runtime_rms: float | None = None
    """The relative RMS error of a runtime that computes every float32 op in 16 bits."""
    one_step: bool = False
    """Whether the values are only a few nodes away from equal inputs."""

    def computed_as(self, dtype: DType) -> DType:
        if self.narrowed and dtype == dtypes.FLOAT64:
            dtype = dtypes.FLOAT32
        return dtypes.FLOAT16 if self._is_rounded(dtype) else dtype

    def of(self, dtype: DType) -> float:
        if self.given is not None and dtypes.is_float(dtype):
            return self.given
        if self._is_rounded(dtype):
            return _ROUNDED_TOLERANCE
        dtype = self.computed_as(dtype)
        if self.one_step and dtype in _ONE_STEP_TOLERANCES:
            return _ONE_STEP_TOLERANCES[dtype]
        return TOLERANCES.get(dtype, 0.0)

    def of_rms(self, dtype: DType) -> float:
        if self.given is None and self._is_rounded(dtype):
            return self.runtime_rms or _ROUNDED_RMS
        return self.of(dtype)

    def _is_rounded(self, dtype: DType) -> bool:
        return self.rounded_to_16_bits and dtype == dtypes.FLOAT32


class Errors(NamedTuple):
    """How far a tensor is from the expected one. Infinite if they differ in more than amount."""

    largest: float = 0.0
    relative_rms: float = 0.0
    """Of the whole tensor, so its large values count most."""
    largest_scaled: float = 0.0
    """Of each value against its own size plus the typical one, which the tolerance bounds."""
    rms_scaled: float = 0.0

    def joined(self, other: "Errors") -> "Errors":
        return Errors(*map(max, self, other))


_BY_TYPE = Tolerance()
_INCOMPARABLE = Errors(np.inf, np.inf, np.inf, np.inf)


def first_difference(
    actual: Sequence[Data],
    expected: Sequence[Data],
    names: Sequence[str] = (),
    tolerance: Tolerance = _BY_TYPE,
) -> str | None:
    """Describe how `actual` first departs from `expected`, or return None if it does not.

    NaNs and infinities must be in the same places, and the two zeros are equal. What is not a
    float must be identical.
    """
    if len(actual) != len(expected):
        return f"there are {len(actual)} values, expected {len(expected)}"
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if difference := value_difference(got, wanted, tolerance):
            label = f"output {names[position]!r}" if names else f"value {position}"
            return f"{label}: {difference}"
    return None


def value_difference(actual: Data, expected: Data, tolerance: Tolerance) -> str | None:
    if isinstance(actual, list) and isinstance(expected, list):
        return first_difference(actual, expected, (), tolerance)
    if difference := _difference_in_kind(actual, expected):
        return difference
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        wrong = np.asarray(got != wanted)
        if wrong.any() and dtypes.is_float(wanted.dtype):
            wrong = _errors(got, wanted, tolerance)[1] > tolerance.of(wanted.dtype)
        if wrong.any():
            index = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
            return (
                f"{np.count_nonzero(wrong)} of {wrong.size} values differ; "
                f"at {list(index)} it is {got[index]}, expected {wanted[index]}"
            )
        if (bound := tolerance.of_rms(wanted.dtype)) < tolerance.of(wanted.dtype):
            error = measure(got, wanted, tolerance).relative_rms
            if error > bound:
                return f"its relative RMS error is {error:.2g}, and the bound is {bound:g}"
    return None


def measure(actual: Data, expected: Data, tolerance: Tolerance) -> Errors:
    """The worst over the tensors of a sequence."""
    if _difference_in_kind(actual, expected):
        return _INCOMPARABLE
    worst = Errors()
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        if np.array_equal(got, wanted):
            continue
        if wanted.dtype.kind in "OUS":
            return _INCOMPARABLE
        absolute, scaled = _errors(got, wanted, tolerance)
        size = _rms(_finite_magnitudes(wanted))
        relative = _rms(absolute) / size if size else _rms(scaled)
        worst = worst.joined(
            Errors(float(absolute.max()), relative, float(scaled.max()), _rms(scaled))
        )
    return worst


def tensors_in(data: Data | None) -> Iterator[Array]:
    if isinstance(data, list):
        for item in data:
            yield from tensors_in(item)
    elif isinstance(data, dict):  # ZipMap's scores, which onnxruntime gives as Python floats
        yield np.array([data[key] for key in sorted(data)], np.float32)
    elif data is not None:
        yield data


def _difference_in_kind(actual: Data, expected: Data) -> str | None:
    if type(actual) is not type(expected):
        return f"it is a {type(actual).__name__}, expected a {type(expected).__name__}"
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() != expected.keys():
        return f"its keys are {sorted(actual)}, expected {sorted(expected)}"
    if isinstance(actual, list) and isinstance(expected, list):
        if len(actual) != len(expected):
            return f"there are {len(actual)} values, expected {len(expected)}"
        return next(filter(None, map(_difference_in_kind, actual, expected)), None)
    if isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray):
        actual_type, expected_type = dtypes.name_of(actual.dtype), dtypes.name_of(expected.dtype)
        if actual_type != expected_type:
            return f"dtype is {actual_type}, expected {expected_type}"
        if actual.shape != expected.shape:
            return f"shape is {list(actual.shape)}, expected {list(expected.shape)}"
    return None


def _widened(values: Array) -> Array:
    fits_float32 = values.itemsize < 4 or values.dtype == dtypes.FLOAT32
    return values.astype(np.float32 if fits_float32 else np.float64, copy=False)


def _finite_magnitudes(values: Array) -> Array:
    wide = _widened(values)
    return np.where(np.isfinite(wide), np.abs(wide), 0)


def _errors(actual: Array, expected: Array, tolerance: Tolerance) -> tuple[Array, Array]:
    """Each value's absolute error, and that error over the value's own size plus a typical one."""
    got, wanted = _widened(actual), _widened(expected)
    magnitudes = _finite_magnitudes(wanted)
    with np.errstate(all="ignore"):
        is_same = (actual == expected) | (np.isnan(got) & np.isnan(wanted))
        absolute = np.where(
            is_same, 0, np.nan_to_num(np.abs(got - wanted), nan=np.inf, posinf=np.inf)
        )
        if not dtypes.is_float(expected.dtype):  # float64 cannot tell neighbours past 2**53 apart
            absolute = np.maximum(absolute, ~is_same)
        # Halved, so that the sum of two huge values stays finite.
        size = magnitudes / 2 + _typical_magnitudes(magnitudes, tolerance.by_column) / 2
        return absolute, np.where(absolute == 0, 0, absolute / size / 2)


def _typical_magnitudes(magnitudes: Array, by_column: bool) -> Array:
    """The median distinct magnitude, which a mask's fill cannot inflate; less in a small column."""
    sample = magnitudes.reshape(-1)[:: magnitudes.size // _SCALE_SAMPLE_SIZE | 1]
    distinct = np.unique(sample[sample != 0])
    typical = np.asarray(distinct[(distinct.size - 1) // 2] if distinct.size else 0)
    if not by_column:
        return typical
    # Most of a peaked softmax is far below one last bit of its peak, and may be flushed to zero.
    scale = typical = np.maximum(typical, _LAST_BIT * min(magnitudes.max(), 1))
    for axis, columns in enumerate(magnitudes.shape):
        others = tuple(each for each in range(magnitudes.ndim) if each != axis)
        # Of many short columns, one may be this much smaller than the rest by chance alone.
        chance = columns ** (2 * columns / magnitudes.size)
        scale = np.minimum(scale, magnitudes.max(others, keepdims=True) * chance)
    return np.asarray(np.maximum(scale, typical * _SMALLEST_COLUMN_SCALE))


def _rms(values: Array) -> float:
    largest = float(values.max())
    if not 0 < largest < np.inf:
        return largest
    return largest * float(np.sqrt(np.mean(np.square(values / largest))))


def with_padding_from(expected: Data, actual: Data, feeds: Mapping[str, Data]) -> Data:
    """`actual`, with the expected values in the rows that are zero because they are padding.

    Rows count as padding if each sequence keeps some, and one input of the shape
    [batch, tokens], or one that reshapes to it, has the same value at all of them.
    """
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return actual
    if actual.ndim != 3 or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return actual
    is_zero = np.asarray(~actual.any(axis=2))
    masks = [data for data in feeds.values() if np.size(data) == is_zero.size]
    is_padding = not is_zero.all(axis=1).any() and any(
        np.unique(np.reshape(mask, is_zero.shape)[is_zero]).size == 1 for mask in masks
    )
    return np.where(is_zero[..., None], expected, actual) if is_padding else actual

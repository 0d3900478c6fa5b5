"""Strict comparison of results: count, then dtype, then shape, then values."""

from collections.abc import Mapping, Sequence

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
_SCALE_SAMPLE_SIZE = 1 << 16


def first_difference(
    actual: Sequence[Data],
    expected: Sequence[Data],
    names: Sequence[str] = (),
    tolerance: float | None = None,
) -> str | None:
    """Describe how `actual` first departs from `expected`, or return None if it does not.

    Floats may differ by `tolerance` (by default their type's own) relative to the expected value
    plus the tensor's typical magnitude. NaNs and infinities must be in the same places, and the
    two zeros are equal. Everything else must be identical.
    """
    if len(actual) != len(expected):
        return f"there are {len(actual)} values, expected {len(expected)}"
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(got, np.ndarray) and isinstance(wanted, np.ndarray):
            difference = _tensor_difference(got, wanted, tolerance)
        elif isinstance(got, list) and isinstance(wanted, list):
            difference = first_difference(got, wanted, (), tolerance)
        elif isinstance(got, dict) and isinstance(wanted, dict) and got.keys() == wanted.keys():
            entries = [np.array([mapping[key] for key in wanted]) for mapping in (got, wanted)]
            difference = _tensor_difference(entries[0], entries[1], TOLERANCES[dtypes.FLOAT32])
        elif got is None and wanted is None:
            difference = None
        else:
            difference = f"it is a {type(got).__name__}, expected a {type(wanted).__name__}"
        if difference:
            label = f"output {names[position]!r}" if names else f"value {position}"
            return f"{label}: {difference}"
    return None


def _tensor_difference(actual: Array, expected: Array, tolerance: float | None) -> str | None:
    actual_type, expected_type = dtypes.name_of(actual.dtype), dtypes.name_of(expected.dtype)
    if actual_type != expected_type:
        return f"dtype is {actual_type}, expected {expected_type}"
    if actual.shape != expected.shape:
        return f"shape is {list(actual.shape)}, expected {list(expected.shape)}"
    wrong = np.asarray(actual != expected)
    if wrong.any() and dtypes.is_float(expected.dtype):
        wrong = ~_close(actual, expected, _tolerance_for(expected.dtype, tolerance))
    if not wrong.any():
        return None
    index = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
    return (
        f"{np.count_nonzero(wrong)} of {wrong.size} values differ; "
        f"at {list(index)} it is {actual[index]}, expected {expected[index]}"
    )


def _tolerance_for(dtype: DType, requested: float | None) -> float:
    return TOLERANCES.get(dtype, 0.0) if requested is None else requested


def _close(actual: Array, expected: Array, tolerance: float) -> Array:
    with np.errstate(all="ignore"):
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        slack = tolerance * typical_magnitude(expected)
        return np.asarray(np.isclose(actual, expected, tolerance, slack, equal_nan=True))


def typical_magnitude(values: Array) -> float:
    """The median distinct magnitude, which a mask's huge fill value cannot inflate."""
    sample = values.reshape(-1)[:: values.size // _SCALE_SAMPLE_SIZE | 1]
    magnitudes = np.unique(np.abs(sample[np.isfinite(sample) & (sample != 0)]))
    return float(magnitudes[(magnitudes.size - 1) // 2]) if magnitudes.size else 0.0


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

"""The masks of attention. True marks a place that is masked out."""

import numpy as np

from opwright.models.dtypes import Array

STRUCTURED = ("causal", "padding", "window")
BATCHES_AND_LENGTHS = ((4, 128), (4, 197), (4, 512), (2, 761), (1, 1283), (1, 2048))


def mask(kind: str, batch: int, length: int) -> Array:
    query, key = np.arange(length)[:, None], np.arange(length)
    match kind:
        case "causal":
            masked = key > query
        case "window":  # an eighth of the length on either side
            masked = abs(key - query) > length // 8
        case "padding":
            masked = key >= padded_lengths(batch, length).reshape(batch, 1, 1, 1)
        case _:
            masked = (np.random.default_rng(0).random((length, length)) < 0.5) & (key != query)
    return np.asarray(masked)


def padded_lengths(batch: int, length: int) -> Array:
    """Spread evenly from the full length down to an eighth; five eighths for a batch of one."""
    shares = np.linspace(1, 1 / 8, batch) if batch > 1 else np.array([5 / 8])
    return np.maximum(shares * length, 1).astype(np.int64)

"""Samples for the paths that only CUDA kernels have."""

import itertools

import numpy as np

from opwright.ops.record import Sample

ONE, LOWEST = np.float32(1), np.finfo(np.float32).min


def softmax(random):
    x = random.standard_normal((3, 8300), np.float32)  # too long for registers
    mask = np.arange(8300) < np.array([[10], [8200], [8300]])
    for zeroes in ("nothing", "masked_rows"):
        yield Sample(x, ONE, np.float32(-np.inf), mask, zeroes=zeroes)
    x = np.array([[np.nan, 1], [np.inf, 1], [-np.inf, -np.inf], [np.nan, -np.inf]], np.float32)
    for zeroes in ("nothing", "masked_rows", "nan_rows"):
        yield Sample(x, ONE, ONE, zeroes=zeroes)


def attention(random):
    def normal(*shapes):
        return [random.standard_normal((1, 1, *shape), np.float32) for shape in shapes]

    query, key, value = normal((5, 8), (100, 8), (100, 8))
    window = np.abs(np.arange(100) - 45 - np.arange(5)[:, None]) > 6
    # What a tile that is put off may hide.
    for fill, zeroes in itertools.product([-np.inf, -1e9, -2, np.nan], ["nothing", "nan_rows"]):
        fill, spoiled = np.float32(fill), value.copy()
        spoiled[0, 0, 3, 1], spoiled[0, 0, 99, 2] = np.nan, np.nan
        bias = np.where(np.arange(100) == 90, np.float32(2e9), np.float32(0))
        yield Sample(query, key, value, ONE, fill, window, zeroes=zeroes)
        yield Sample(query, key, spoiled, ONE, fill, window, zeroes=zeroes)
        yield Sample(query, key, value, ONE, fill, window, bias, fills="scores", zeroes=zeroes)
        yield Sample(query, key, value, ONE, fill, np.array(True), zeroes=zeroes)
    # An added fill hides neither a NaN nor a score that makes up for it.
    for extreme, scale in itertools.product([np.nan, 1e6, -1e6], [ONE, -ONE]):
        wild, fill = key.copy(), np.float32(-1e4)
        wild[0, 0, 98, 0] = extreme
        yield Sample(query, wild, value, scale, fill, window, fills="bias")
        yield Sample(query, wild, value, scale, fill, None, window * fill)
    yield Sample(query, key, value, ONE, LOWEST, np.array(True))
    yield Sample(*normal((3, 150), (9, 150), (9, 140)), np.float32(0.1), ONE)
    yield Sample(*normal((3, 4), (0, 4), (0, 4)), ONE, ONE)


def sparse(random):
    for rows in (random.integers(0, 900, 700), np.sort(random.integers(0, 900, 700))):
        indices = np.stack([rows, np.arange(700)], 1)
        yield Sample(indices, np.arange(700), np.array([1000, 700]), np.int64(-1))
    yield Sample(np.array([[65900], [3]]), np.arange(2), np.array([66000]), np.int64(-1))


def fill(random):
    x = random.standard_normal((2, 1, 3, 1, 2, 2100), np.float32)
    yield Sample(x, random.random((2, 1, 2, 1, 2100)) < 0.5, ONE)


HARD_CASES = {
    "MaskedAttention": attention,
    "MaskedFill": fill,
    "MaskedSoftmax": softmax,
    "SparseFillEmptyRows": sparse,
}

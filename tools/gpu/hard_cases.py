"""Samples for the paths that only CUDA kernels have."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.random import Generator

from opwright.models.dtypes import Array
from opwright.ops.record import Sample

ONE, LOWEST = np.float32(1), np.finfo(np.float32).min


def softmax(random: Generator) -> Iterator[Sample]:
    x = random.standard_normal((3, 4300), np.float32)  # too long for registers
    mask = np.arange(4300) < np.array([[10], [4200], [4300]])
    for zeroes in ("nothing", "masked_rows"):
        yield Sample(x, ONE, np.float32(-np.inf), mask, zeroes=zeroes)
    x = np.array([[np.nan, 1], [np.inf, 1], [-np.inf, -np.inf], [np.nan, -np.inf]], np.float32)
    for zeroes in ("nothing", "masked_rows", "nan_rows"):
        yield Sample(x, ONE, ONE, zeroes=zeroes)
    lengths = (1, 3, 7, 9, 121, 123, 128, 249, 255, 505, 512, 2041, 2047, 2048, 2056, 4095)
    for length, dtype in itertools.product(lengths, (np.float16, np.float32)):
        x = 4 * random.standard_normal((2, 5, length)).astype(dtype)
        bias = random.standard_normal((2, 1, length), np.float32)
        yield Sample(x, ONE, -ONE, random.random((5, length)) < 0.5, bias)


def _normal(random: Generator, dtype: Any, *shapes: tuple[int, ...]) -> list[Array]:
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def _what_low_tiles_may_hide(random: Generator, dtype: Any) -> Iterator[Sample]:
    """The window leaves tiles on both sides to skip, and a plain one in its middle."""
    query, key, value = _normal(random, dtype, (1, 1, 20, 8), (1, 1, 330, 8), (1, 1, 330, 8))
    window = np.abs(np.arange(330) - 150 - np.arange(20)[:, None]) > 60
    bias = np.where(np.arange(330) == 320, np.float32(2e9), np.float32(0))
    spoiled = value.copy()
    spoiled[0, 0, 3, 1], spoiled[0, 0, 329, 2] = np.nan, np.inf
    fills = np.array([-np.inf, -1e9, -2, np.nan], np.float32)
    for fill, zeroes in itertools.product(fills, ["nothing", "nan_rows"]):
        yield Sample(query, key, value, ONE, fill, window, zeroes=zeroes)
        yield Sample(query, key, spoiled, ONE, fill, window, zeroes=zeroes)
        yield Sample(query, key, value, ONE, fill, window, bias, fills="scores", zeroes=zeroes)
        yield Sample(query, key, value, ONE, fill, np.array(True), zeroes=zeroes)
    # An added fill hides neither a NaN nor a score that makes up for it.
    for extreme, scale in itertools.product([np.nan, 6e4, -6e4], [ONE, -ONE]):
        wild, fill = key.copy(), np.float32(-1e4)
        wild[0, 0, 328, 0] = extreme
        yield Sample(query, wild, value, scale, fill, window, fills="bias")
        yield Sample(query, wild, value, scale, fill, None, window * fill)
    # Nor does a fill that replaces the score, where the scores that are left are lower still.
    yield Sample(query * 0 + 30, key * 0 - 30, value, ONE, np.float32(-2000), window)
    yield Sample(query, key, value, ONE, LOWEST, np.array(True))
    yield Sample(query, key, value, 0 * ONE, ONE)


def _each_form(random: Generator, dtype: Any) -> Iterator[Sample]:
    scale, low = np.float32(0.1), np.float32(-np.inf)
    for size in (16, 72):
        operands = _normal(random, dtype, (2, 2, 140, size), (2, 1, 272, size), (2, 2, 272, size))
        yield Sample(*operands, scale, low, np.arange(272) > np.arange(140)[:, None] + 132)
    yield Sample(*operands, scale, low, np.arange(272) >= np.reshape([272, 70], (2, 1, 1, 1)))
    yield Sample(*operands, scale, low, np.arange(272) // 64 % 2 == 1)
    yield Sample(*operands, scale, low, None, random.standard_normal((2, 140, 272), np.float32))
    # Few queries and a long cache, so that the keys are shared out and the heads stacked.
    for queries, size in ((1, 16), (7, 72), (2, 5), (1, 140)):
        shapes = (2, 6, queries, size), (2, 2, 530, size), (2, 2, 530, size)
        operands = _normal(random, dtype, *shapes)
        padding = np.arange(530) < np.reshape([300, 530], (2, 1, 1, 1))
        yield Sample(*operands, scale, low, padding, zeroes="masked_rows", merge_heads=1)
    query, key, value = _normal(random, dtype, (1, 6, 3, 8), (1, 2, 530, 8), (1, 2, 530, 8))
    yield Sample(query, key, value, scale, -ONE, random.random((6, 1, 530)) < 0.5)
    query[0, 1, 2, 0], value[0, 0, 500, 3] = np.nan, np.nan
    yield Sample(query, key, value, scale, low, zeroes="nan_rows")
    yield Sample(*_normal(random, dtype, (1, 1, 3, 8), (1, 1, 0, 8), (1, 1, 0, 8)), ONE, ONE)
    yield Sample(*_normal(random, dtype, (1, 1, 30, 8), (1, 1, 0, 8), (1, 1, 0, 8)), ONE, ONE)


def attention(random: Generator) -> Iterator[Sample]:
    yield from _what_low_tiles_may_hide(random, np.float16)
    for dtype in (np.float16, np.float32):
        yield from _each_form(random, dtype)


def sparse(random: Generator) -> Iterator[Sample]:
    for rows in (random.integers(0, 900, 700), np.sort(random.integers(0, 900, 700))):
        indices = np.stack([rows, np.arange(700)], 1)
        yield Sample(indices, np.arange(700), np.array([1000, 700]), np.int64(-1))
    yield Sample(np.array([[65900], [3]]), np.arange(2), np.array([66000]), np.int64(-1))


def fill(random: Generator) -> Iterator[Sample]:
    x = random.standard_normal((2, 1, 3, 1, 2, 2100), np.float32)
    yield Sample(x, random.random((2, 1, 2, 1, 2100)) < 0.5, ONE)
    for dtype in (np.uint8, np.float16, np.float32, np.int64):
        x = random.integers(0, 99, (3, 2, 19, 37)).astype(dtype)
        for shape in ((37,), (19, 37), (3, 1, 19, 37), (3, 1, 1, 37), (3, 1, 19, 1), x.shape, ()):
            yield Sample(x, random.random(shape) < 0.5, dtype(100))


def split(random: Generator) -> Iterator[Sample]:
    for dtype in (np.uint8, np.float16, np.float32, np.int64):
        x = random.integers(0, 99, (41, 203)).astype(dtype)
        yield Sample(x, [1, 17, 34, 50, 187], axis=1, num_outputs=6)
        yield Sample(x, 3, num_outputs=3)
        yield Sample(np.tile(x, (3, 2)), [19, 40, 300, 320, 340, 370], axis=1, num_outputs=7)


HARD_CASES = {
    "MaskedAttention": attention,
    "MaskedFill": fill,
    "MaskedSoftmax": softmax,
    "SparseFillEmptyRows": sparse,
    "TensorSplit": split,
}

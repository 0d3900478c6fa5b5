"""A causal mask and a window that follow from positions, so that no tensor has to hold them."""

from typing import Any, NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.kernel import simd
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import INFINITY, LANES, ONE, ZERO, exp, magnitude
from opwright.ops.kernel.tiles import HEIGHT, TILE_SIZE, WIDTH

_MINUS_TWO = np.float32(-2)


class Band(NamedTuple):
    """A query at position p sees the keys from p - window + 1 to p."""

    position: int
    """That of the first query. The others follow it."""
    window: int
    last_move: int
    """The position after which the start of the window stays where it is."""
    softcap: np.float32
    """What the scores are squeezed below, or 0."""


@jit_inline
def keys_seen(band: Band, queries: int, keys: int) -> range:
    """Those that any of the queries sees."""
    stop = min(band.position + queries, keys)
    return range(min(max(min(band.position, band.last_move) - band.window + 1, 0), stop), stop)


@jit_inline
def capped(scores: Any, softcap: np.float32) -> Any:
    """`softcap * tanh(scores / softcap)`"""
    decay = exp(magnitude(scores) * (_MINUS_TWO / softcap))
    size = (ONE - decay) / (ONE + decay) * softcap
    return simd.select(scores < ZERO, ZERO - size, size)


@jit_inline
def cap_tile(band: Band, scores: Array, start: int) -> None:
    if band.softcap > ZERO:
        for place in range(start, start + TILE_SIZE, WIDTH):
            simd.store(scores, place, capped(simd.load(scores, place, WIDTH), band.softcap))


@jit_inline
def hide_in_tile(band: Band, logits: Array, start: int, key: int) -> None:
    """Each row of the tile is a key, from `key` on, and each lane a query."""
    first_to_see = key - band.position
    if first_to_see + HEIGHT <= 1 and first_to_see + band.window >= WIDTH:
        return
    for row in range(HEIGHT):
        first, place = first_to_see + row, start + row * WIDTH
        stop = WIDTH if key + row + band.window > band.last_move else first + band.window
        sees = simd.first_lanes(stop, WIDTH) ^ simd.first_lanes(first, WIDTH)
        simd.store(logits, place, simd.select(sees, simd.load(logits, place, WIDTH), -INFINITY))


@jit_inline
def hide_in_row(band: Band, logits: Any, query: int, key: int, count: int) -> Any:
    """Each lane is a key, from `key` on, and there are only `count` of them."""
    stop = band.position + query + 1 - key
    first = min(band.position + query, band.last_move) + 1 - band.window - key
    seen = simd.first_lanes(stop, LANES) ^ simd.first_lanes(first, LANES)
    return simd.select(seen & simd.first_lanes(count, LANES), logits, -INFINITY)

"""One step of a decoder as its kernel sees it, and the writing of the cache."""

from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.masked_attention.cpu_band import Band
from opwright.ops.builtin.masked_attention.cpu_problem import View
from opwright.ops.builtin.masked_softmax.cpu_masking import Masking
from opwright.ops.builtin.rotary.cpu import turn_head
from opwright.ops.kernel import jit
from opwright.ops.kernel.memory import fill
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import ZERO


class Cache(NamedTuple):
    """The keys or the values. A plane is one head of one sequence."""

    new: View
    past: Array
    past_rows: int
    present: View
    is_in_place: bool
    turned_pairs: int


class Tables(NamedTuple):
    cos: Array
    sin: Array
    interleaved: int


class Step(NamedTuple):
    query: View
    keys: Cache
    values: Cache
    mask: View
    bias: View
    out: View
    masking: Masking
    tables: Tables
    firsts: Array
    """For each sequence, the row of its first new token."""
    lengths: Array
    """For each sequence, how many of its rows can be seen."""
    total: int
    is_causal: bool
    window: int
    softcap: np.float32


@jit_inline
def band_of(step: Step, batch: int, token: int) -> Band:
    """For the queries from `token` on. Past all the keys, a query sees every one of them."""
    position = step.firsts[batch] + token if step.is_causal else step.total
    last_move = step.lengths[batch] - 1 if step.softcap > ZERO else step.total
    return Band(position, step.window, last_move, step.softcap)


@jit_inline
def place_of(view: View, batch: int, head: int, row: int) -> int:
    return batch * view.batch_stride + head * view.head_stride + row * view.row_stride


@jit_inline
def past_of(cache: Cache, plane: int) -> Array:
    return cache.past[plane * cache.past_rows * cache.new.columns :]


@jit_inline
def present_of(cache: Cache, plane: int) -> Array:
    return cache.present.data[plane * cache.present.rows * cache.new.columns :]


@jit
def turn(out: Array, x: Array, size: int, tables: Tables, pairs: int, position: int) -> None:
    """One head of one token. With no pairs, it is only copied."""
    start, stop = position * pairs, (position + 1) * pairs
    cos, sin = tables.cos[start:stop], tables.sin[start:stop]
    turn_head(out, x, size, cos, sin, pairs, tables.interleaved)


@jit
def append(cache: Cache, tables: Tables, plane: int, first: int) -> None:
    """Write the new rows from row `first` on, and the zeros after them."""
    new, present, size = cache.new, present_of(cache, plane), cache.new.columns
    for token in range(new.rows):
        row = new.data[place_of(new, plane // new.heads, plane % new.heads, token) :]
        turn(
            present[(first + token) * size :], row, size, tables, cache.turned_pairs, first + token
        )
    stop = first + new.rows
    if not cache.is_in_place and stop < cache.present.rows:
        fill(present, stop * size, ZERO, (cache.present.rows - stop) * size)

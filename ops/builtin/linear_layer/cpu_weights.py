"""Bringing a block of weights to the tiles: fetching it ahead, and copying it into panels."""

from typing import NamedTuple

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu_blocks import PANEL_WIDTH, Block, Plan, ceiling
from opwright.ops.kernel import jit, simd
from opwright.ops.kernel.integers import round_to_pairs
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import ONE

# A block is copied in strips of rows, and so that memory does not idle meanwhile, a few rows of
# the next block are fetched with each.
_STRIP_DEPTH, _FETCHED_PER_STRIP = 16, 4


class Weights(NamedTuple):
    """A matrix. The columns of a panel lie side by side."""

    data: Array
    row_stride: int
    panel_stride: int


@jit_inline
def start_of(weights: Weights, row: int, column: int) -> int:
    """`column` is the first of a panel."""
    return row * weights.row_stride + column // PANEL_WIDTH * weights.panel_stride


@jit_inline
def fetch_rows(weights: Weights, block: Block, first: int, count: int) -> None:
    """Start fetching these rows of the block, as far as it has them."""
    for row in range(block.top + first, block.top + min(first + count, block.depth)):
        start = start_of(weights, row, block.column)
        for panel in range(block.panels):
            prefetch(weights.data, start + panel * weights.panel_stride, PANEL_WIDTH)
        # A row that starts inside a cache line ends in one more.
        last = start + (block.panels - 1) * weights.panel_stride + PANEL_WIDTH - 1
        prefetch(weights.data, last, 1)


@jit_inline
def _copy_strip(weights: Weights, source: int, depth: int, width: int, target: Array) -> None:
    for row in range(depth):
        values = simd.load_first(
            weights.data, source + row * weights.row_stride, PANEL_WIDTH, width
        )
        simd.store(target, row * PANEL_WIDTH, values)


@jit
def copy_block(weights: Weights, plan: Plan, block: Block, following: Block, panels: Array) -> int:
    """Write [panel, row, column], and return how many rows of `following` have been fetched."""
    fetched = 0
    for row in range(0, block.depth, _STRIP_DEPTH):
        fetch_rows(weights, following, fetched, _FETCHED_PER_STRIP)
        fetched += _FETCHED_PER_STRIP
        for panel in range(block.panels):
            column = block.column + panel * PANEL_WIDTH
            source, depth = start_of(weights, block.top + row, column), block.depth - row
            target = panels[(panel * block.depth + row) * PANEL_WIDTH :]
            # With constant sizes, the loop is unrolled and needs no masks.
            if depth >= _STRIP_DEPTH and column + PANEL_WIDTH <= plan.columns:
                _copy_strip(weights, source, _STRIP_DEPTH, PANEL_WIDTH, target)
            else:
                _copy_strip(
                    weights, source, min(depth, _STRIP_DEPTH), plan.columns - column, target
                )
    return fetched


@jit_inline
def _round_strip(
    weights: Weights, source: int, depth: int, width: int, target: Array, scales: Array
) -> None:
    factors = ONE / simd.load_first(scales, 0, PANEL_WIDTH, width)
    for row in range(0, depth, 2):
        # An odd last row is paired with itself, and meets a zero in x.
        upper = source + row * weights.row_stride
        lower = source + min(row + 1, depth - 1) * weights.row_stride
        first = simd.load_first(weights.data, upper, PANEL_WIDTH, width)
        second = simd.load_first(weights.data, lower, PANEL_WIDTH, width)
        simd.store(target, row // 2 * PANEL_WIDTH, round_to_pairs(first, second, factors))


@jit
def round_block(
    weights: Weights, columns: int, block: Block, following: Block, panels: Array, scales: Array
) -> int:
    """Like `copy_block`, but each two rows become one row of pairs of int16."""
    fetched, steps = 0, ceiling(block.depth, 2)
    for row in range(0, block.depth, _STRIP_DEPTH):
        fetch_rows(weights, following, fetched, _FETCHED_PER_STRIP)
        fetched += _FETCHED_PER_STRIP
        for panel in range(block.panels):
            column = block.column + panel * PANEL_WIDTH
            source, depth = start_of(weights, block.top + row, column), block.depth - row
            target, own = panels[(panel * steps + row // 2) * PANEL_WIDTH :], scales[column:]
            if depth >= _STRIP_DEPTH and column + PANEL_WIDTH <= columns:
                _round_strip(weights, source, _STRIP_DEPTH, PANEL_WIDTH, target, own)
            else:
                _round_strip(weights, source, min(depth, _STRIP_DEPTH), own.size, target, own)
    return fetched

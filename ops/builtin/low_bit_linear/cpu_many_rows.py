"""The kernel for many rows, whose time goes into multiplying.

The rows are made ready once, in tiles. A task then unpacks a few panels of weights into the cache,
and passes its tiles over them.
"""

from typing import NamedTuple

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.builtin.linear_layer.cpu_blocks import ceiling
from opwright.ops.builtin.low_bit_linear import cpu_byte_tiles as byte_tiles
from opwright.ops.builtin.low_bit_linear.cpu_layer import (
    Layer,
    after,
    as_words,
    fetch_columns,
    has_zero_points,
    write_results,
)
from opwright.ops.builtin.low_bit_linear.cpu_panels import (
    panel_at,
    panel_columns,
    panel_size,
    unpack_panel,
)
from opwright.ops.builtin.low_bit_linear.cpu_rows import GROUP, Input, load_row, round_row
from opwright.ops.kernel import Context, jit, parallel_for, scratch, simd
from opwright.ops.kernel.memory import prefetch
from opwright.ops.kernel.native import jit_inline
from opwright.ops.kernel.simd_math import LANES
from opwright.ops.kernel.tiles import (
    HEIGHT,
    TILE_SIZE,
    WIDTH,
    add_product_of_rows,
    store_tile,
    zero_tile,
)

# A task's rows and panels share the second cache.
_MOST_ROWS = 384
_MOST_PANELS, _MOST_PANEL_WORDS = 4, 64 << 10
_TASKS_WANTED = 32
_ELEMENTS_PER_TASK = 1 << 13


class _Tiles(NamedTuple):
    data: Array
    number: int
    height: int
    size: int


class _Plan(NamedTuple):
    panels: int
    across: int
    """How many tasks share the panels."""
    down: int


@jit
def _prepare_task(
    ctx: Context, task: int, x: Input, layer: Layer, tiles: _Tiles, share: int
) -> None:
    layout = layer.layout
    values = scratch(ctx, layout.padded_depth, np.float32)
    for index in range(task * share, min((task + 1) * share, tiles.number)):
        tile = tiles.data[index * tiles.size : (index + 1) * tiles.size]
        for row in range(tiles.height):
            source = min(index * tiles.height + row, layer.rows - 1)
            if layout.span:
                load_row(x, source, values)
                round_row(values, layout, byte_tiles.row_of_tile(tile, layout, row))
            else:
                load_row(x, source, tile[row * (tiles.size // HEIGHT) :][: values.size])


@jit
def _multiply_floats(tile: Array, stride: int, weights: Array, depth: int, target: Array) -> None:
    sums = zero_tile(HEIGHT, tile.dtype)
    store_tile(target, 0, add_product_of_rows(sums, tile, stride, weights, WIDTH, depth))


@jit_inline
def _fetch_results(layer: Layer, first: int, rows: int, column: int) -> None:
    for row in range(first, first + rows):
        prefetch(layer.out, row * layer.layout.columns + column, WIDTH)
        if layer.residual.size:
            prefetch(layer.residual, row * layer.layout.columns + column, WIDTH)


@jit_inline
def _write_tile(layer: Layer, sums: Array, first: int, rows: int, column: int) -> None:
    for row in range(rows):
        second = simd.load(sums, row * WIDTH + LANES, LANES)
        for offset in range(0, panel_columns(layer), LANES):
            own = simd.load(sums, row * WIDTH + offset, LANES)
            write_results(layer, first + row, column + offset, own, second)


@jit
def _multiply_task(ctx: Context, task: int, layer: Layer, tiles: _Tiles, plan: _Plan) -> None:
    layout, (down, across), width = layer.layout, divmod(task, plan.across), panel_columns(layer)
    first_panel = across * plan.panels // plan.across
    panels, first_column = (
        (across + 1) * plan.panels // plan.across - first_panel,
        first_panel * width,
    )
    first_tile, last_tile = down * tiles.number // plan.down, (down + 1) * tiles.number // plan.down
    spare = TILE_SIZE + layout.words * LANES
    memory = scratch(ctx, spare + panels * panel_size(layout), np.float32)
    sums, words, unpacked = memory[:TILE_SIZE], as_words(memory[TILE_SIZE:spare]), memory[spare:]
    for index in range(panels):
        panel = panel_at(unpacked, layout, index)
        unpack_panel(ctx, layer, first_column + index * width, panel, words)
    # A thread's next task is mostly the next one, whose weights arrive while this one multiplies.
    share, fetched = ceiling(width, last_tile - first_tile), first_column + panels * width
    last_fetched = min(fetched + panels * width, layout.columns)
    has_points = has_zero_points(layer.first) or has_zero_points(layer.up)
    for place in range(first_tile, last_tile):
        tile, row = after(tiles.data, place * tiles.size), place * tiles.height
        rows = min(tiles.height, layer.rows - row)
        for index in range(panels):
            panel, column = panel_at(unpacked, layout, index), first_column + index * width
            if fetched < last_fetched:
                fetch_columns(layer.first, layout, fetched, share)
                fetch_columns(layer.up, layout, fetched, share if layer.up.words.size else 0)
                fetched += share
            _fetch_results(layer, row, rows, column)
            if layout.span:
                rounded = byte_tiles.row_of_tile(tile, layout, 0)
                byte_tiles.multiply_tile(rounded, layout, panel, sums, has_points)
            else:
                _multiply_floats(tile, tiles.size // HEIGHT, panel.steps, layout.padded_depth, sums)
            _write_tile(layer, sums, row, rows, column)


@jit
def multiply_many_rows(ctx: Context, x: Input, layer: Layer) -> None:
    layout = layer.layout
    # A cache line between rows of floats keeps them out of one set of the cache.
    height, size = int(HEIGHT), HEIGHT * (layout.padded_depth + GROUP)
    if layout.span:
        height, size = int(byte_tiles.HEIGHT), byte_tiles.tile_size(layout)
    count, share = ceiling(layer.rows, height), ceiling(_ELEMENTS_PER_TASK, height * x.depth)
    tiles = _Tiles(scratch(ctx, count * size, np.float32), count, height, size)
    parallel_for(ctx, _prepare_task, ceiling(count, share), (x, layer, tiles, share))
    panels, down = ceiling(layout.columns, panel_columns(layer)), ceiling(layer.rows, _MOST_ROWS)
    most_panels = min(max(_MOST_PANEL_WORDS // panel_size(layout), 1), _MOST_PANELS)
    across = min(max(ceiling(panels, most_panels), ceiling(_TASKS_WANTED, down)), panels)
    parallel_for(ctx, _multiply_task, down * across, (layer, tiles, _Plan(panels, across, down)))

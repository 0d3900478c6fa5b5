"""An example as coloured grids, for the terminal and for SVG to draw."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.record import NUM_OUTPUTS
from opwright.tools.figures.examples import Example

# Tints of Okabe and Ito's colours, which colour-blind readers can tell apart.
_PALETTE = ("#9fd3f2", "#f5c873", "#86d6bd", "#e3b3cf", "#f5ee94", "#f0a97a", "#b3bfe8")
_PLAIN, _MARKED = "#ffffff", "#cfd4da"

Colours = tuple[str, ...]


@dataclass(frozen=True)
class Cell:
    text: str
    colours: Colours
    """Several for an element that goes to several pieces."""


@dataclass(frozen=True)
class Grid:
    name: str
    shape: str
    rows: list[list[Cell]]
    """Matrices along the leading axes are stacked, with an empty row between them."""


@dataclass(frozen=True)
class Figure:
    call: str
    inputs: list[Grid]
    outputs: list[Grid]
    legend: str


def figure_of(example: Example) -> Figure:
    op, sample = example.op, example.sample
    given = {
        operand.name: data
        for operand, data in zip(op.inputs, sample.inputs, strict=False)
        if data is not None
    }
    results = dict(zip(output_names(example), example.outputs, strict=False))
    colours, legend = _traced_colours(example)
    arguments = [
        f"{key}={value!r}" for key, value in sample.attributes.items() if key != NUM_OUTPUTS
    ]
    call = f"{op.name}({', '.join([*given, *arguments])})"
    return Figure(call, _grids(given, colours), _grids(results, colours), legend)


def output_names(example: Example) -> list[str]:
    names = [operand.name for operand in example.op.outputs]
    if not example.op.is_variadic:
        return names
    pieces = range(len(example.outputs) - len(names) + 1)
    return [*names[:-1], *(f"{names[-1]}[{index}]" for index in pieces)]


def _traced_colours(example: Example) -> tuple[dict[str, list[Colours]], str]:
    """Run the reference on a distinct number for each element, and see where those come out.

    An op that computes with its elements, and does not just move them, gets no colours from here.
    """
    op, sample = example.op, example.sample
    inputs, sources, random = list(sample.inputs), {}, np.random.default_rng(0)
    for position, (operand, data) in enumerate(zip(op.inputs, sample.inputs, strict=False)):
        if data is not None and isinstance(operand.type, str) and data.dtype == dtypes.FLOAT32:
            inputs[position] = tags = np.asarray(random.random(data.shape, np.float32))
            sources[operand.name] = tags.reshape(-1).tolist()
    try:
        outputs = op.evaluate(inputs, op.keywords(sample.attributes, len(example.outputs)))
    except ValueError:  # the op cares what the numbers are
        return {}, ""
    arrivals = {
        name: output.reshape(-1).tolist()
        for name, output in zip(output_names(example), outputs, strict=False)
        if output.dtype == dtypes.FLOAT32
    }
    tag_colours: dict[float, dict[str, None]] = defaultdict(dict)
    arrived = {tag for tags in arrivals.values() for tag in tags}
    if not sources or not arrived or arrived.difference(*sources.values()):
        return {}, "A darker blue marks a larger magnitude." * bool(sources)
    for index, group in enumerate((arrivals if op.is_variadic else sources).values()):
        for tag in arrived.intersection(group):
            tag_colours[tag][_colour(index)] = None
    colours = {
        name: [tuple(tag_colours[tag]) or (_PLAIN,) for tag in numbers]
        for name, numbers in (sources | arrivals).items()
    }
    if not op.is_variadic:
        return colours, "A colour marks the input that an element comes from."
    for index, (name, pieces) in enumerate(arrivals.items()):
        colours[name] = [(_colour(index),)] * len(pieces)
    return colours, "A colour marks the piece that an element goes to."


def _colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def _grids(tensors: dict[str, Array], colours: dict[str, list[Colours]]) -> list[Grid]:
    previous: Array | None = None
    grids: list[Grid] = []
    for name, data in tensors.items():
        tints = colours.get(name) or _shades(data)
        cells = [Cell(text_of(item), tint) for item, tint in zip(data.flat, tints, strict=True)]
        width = data.shape[-1] if data.ndim else 1
        if previous is not None and _are_entries(previous, data):
            # A sparse tensor's values stand beside their indices, and lend them their colours.
            width = 1
            rows = [
                [dataclasses.replace(cell, colours=value.colours) for cell in row]
                for row, value in zip(grids[-1].rows, cells, strict=True)
            ]
            grids[-1] = dataclasses.replace(grids[-1], rows=rows)
        height = data.shape[-2] if data.ndim > 2 else math.inf
        grids.append(
            Grid(
                name,
                str(list(data.shape)) if data.ndim else "scalar",
                list(_rows(cells, width, height)),
            )
        )
        previous = data
    return grids


def _are_entries(indices: Array, values: Array) -> bool:
    is_index_matrix = indices.dtype in dtypes.INTEGERS and indices.ndim == 2 and indices.size > 0
    return is_index_matrix and values.shape == indices.shape[:1] and values.dtype != indices.dtype


def _rows(cells: Sequence[Cell], width: int, height: float) -> Iterator[list[Cell]]:
    for number, start in enumerate(range(0, len(cells), max(width, 1))):
        if number and number % height == 0:
            yield []
        yield list(cells[start : start + width])


def _shades(data: Array) -> list[Colours]:
    """True is grey, and a float is the bluer the larger it is."""
    if data.dtype == dtypes.BOOL:
        return [(_MARKED if item else _PLAIN,) for item in data.flat]
    if not dtypes.is_float(data.dtype) or data.size < 2:
        return [(_PLAIN,)] * data.size
    sizes = np.nan_to_num(np.abs(data.astype(np.float64)), posinf=0).reshape(-1)
    full = np.array(list(bytes.fromhex(_PALETTE[0][1:])))
    steps = np.round(8 * sizes / (sizes.max() or 1)) / 8
    return [("#" + bytes((255 + (full - 255) * step).astype(np.uint8)).hex(),) for step in steps]


def text_of(item: object) -> str:
    if isinstance(item, bool | np.bool_):
        return "T" if item else "F"
    if isinstance(item, str | int | np.integer):
        return str(item)
    number = float(item)  # type: ignore[arg-type]
    return f"{number:.4g}" if number.is_integer() or abs(number) >= 100 else f"{number:.2g}"

"""The input sets that a model is tried on."""

import enum
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.dtypes import Array, Data
from opwright.models.graphs import element_type, required_inputs, stored_tensors, to_array
from opwright.models.inputs import is_fixed
from opwright.verification.inputs import roles
from opwright.verification.inputs.demands import Table
from opwright.verification.inputs.sizes import Axes, Pins
from opwright.verification.inputs.values import INTEGER_RANGES, Filler, Floats, Masks

Sizes = dict[str, int]

# Each row gives the dynamic axes their sizes, in turn. Distinct odd sizes expose mixed-up axes
# and remainders; equal ones suit models that tie axes together without naming them alike.
_USUAL = (
    ((2, 7, 5, 3, 11), Floats.NORMAL, Masks.SCATTERED),
    ((3, 12, 6, 4, 8), Floats.NORMAL, Masks.PADDED_RIGHT),
    ((2, 9, 4, 5, 6), Floats.LARGE, Masks.PADDED_LEFT),
    ((1,), Floats.NORMAL, Masks.FULL),
    ((6,), Floats.NORMAL, Masks.SCATTERED),
    ((2, 37, 9, 4, 3), Floats.NORMAL, Masks.PADDED_LEFT),
)
# For models whose demands inference cannot follow.
_SPARE_SIZES = (
    *((2,), (3,), (4,), (12,), (1, 64, 64, 64, 64), (1, 3, 64, 64), (2, 3, 96, 96)),
    *((1, 3, 224, 224), (1, 224, 224), (1, 80, 3000), (1, 16000)),
)
_SPARE_FLOATS = (Floats.BELOW_ONE, Floats.ABOVE_ONE, Floats.LARGE_AND_POSITIVE, Floats.NEGATIVE)
_MOST_SETS_OF_ONE_SHAPE = 3
# Past the tiles of any kernel, and past the buckets of T5's relative positions.
_LONG = 163
# Some models start their positions at 2, and leave the table's first rows to padding.
_POSITION_OFFSETS = (0, 1, 2)
_NEW_TOKENS = 3
# In elements. They keep one run to some seconds and a few GB.
_MOST_INPUT, _MOST_WORK, _MOST_WEIGHTS_READ = 1 << 27, 1 << 31, 1 << 38
_WORK_FOR_A_SMALL_BATCH = 1 << 27


class Purpose(enum.Enum):
    ALWAYS = enum.auto()
    SPARE_SIZES = enum.auto()
    """For when the model has refused most sizes."""
    SPARE_VALUES = enum.auto()
    """For when some output has been NaN, empty or the same throughout."""


@dataclass(frozen=True)
class Trial:
    """One kind of input set, with the sizes to try for it, boldest first."""

    axes: Axes
    layouts: Sequence[Sizes]
    seed: int
    floats: Floats = Floats.NORMAL
    masks: Masks = Masks.FULL
    purpose: Purpose = Purpose.ALWAYS
    defaults: Sequence[ir.Value] = ()
    """Inputs that have an initializer, and are given other values."""
    rows_to_visit: Mapping[ir.Value, Array] = field(default_factory=dict)

    def feeds(self) -> Iterator[dict[str, Data]]:
        axes = self.axes
        has_integers = any(element_type(value) in dtypes.INTEGERS for value in axes.inputs)
        kept_small = roles.values_that_decide_sizes(axes.graph)
        counts_its_mask = roles.counts_its_mask(axes.graph)
        for integer_range in INTEGER_RANGES if has_integers else (None,):
            for sizes in self.layouts:
                past = sizes[axes.past] if axes.past else 0
                tokens = sizes[axes.tokens] if isinstance(axes.tokens, str) else axes.tokens
                masks = Masks.FULL if counts_its_mask else self.masks
                total = tokens and past + tokens
                filler = Filler(
                    self.seed,
                    self.floats,
                    masks,
                    integer_range,
                    kept_small,
                    self.rows_to_visit,
                    total,
                )
                shapes = axes.shapes(sizes)
                yield {
                    value.name or "": filler.fill(value, shapes[value.name or ""])
                    for value in axes.inputs
                } | dict(map(_other_than_default, self.defaults))


def _other_than_default(value: ir.Value) -> tuple[str, Data]:
    assert value.const_value is not None
    default = to_array(value.const_value)
    return value.name or "", np.asarray(default * 0.75 + 0.01).astype(default.dtype)


def trials(model: ir.Model, pins: Pins, other: ir.Graph | None = None) -> Iterator[Trial]:
    """Small sizes first, then long ones, then those that reach the end of each position table.

    `other` is the graph that the model is to be compared with.
    """
    axes, seeds = Axes(model, pins), itertools.count()
    uses: Counter[str] = Counter()
    to_visit = {
        value: roles.changed_rows(value, other) for value in axes.inputs if other is not None
    }

    def unless_repeated(layouts: list[Sizes], floats: Floats, masks: Masks) -> Iterator[Trial]:
        uses.update(map(repr, layouts[:1]))
        if layouts and uses[repr(layouts[0])] <= _MOST_SETS_OF_ONE_SHAPE:
            yield Trial(axes, layouts, next(seeds), floats, masks, rows_to_visit=to_visit)

    for row, floats, masks in _USUAL:
        yield from unless_repeated(_layouts(axes, row), floats, masks)
    usual = _layouts(axes, _USUAL[1][0])
    for layouts in (*_decoding_steps(axes), *_long_layouts(axes, model)):
        if layouts and repr(layouts[0]) not in uses:
            yield from unless_repeated(layouts, Floats.NORMAL, Masks.FULL)
    defaults = [
        value
        for value in (model.graph.inputs if model.ir_version >= 4 else ())
        if value.const_value is not None and value.const_value.dtype.numpy() in dtypes.FLOATS
    ]
    if defaults:
        yield Trial(axes, usual, next(seeds), defaults=defaults)
    for spare in _SPARE_SIZES if axes.all else ():
        layouts = _distinct([dict(zip(axes.all, itertools.cycle(spare)))], axes)
        layouts = [sizes for sizes in layouts if axes.cost(sizes)[0] <= _MOST_INPUT]
        yield Trial(axes, layouts, next(seeds), purpose=Purpose.SPARE_SIZES)
    for floats in _SPARE_FLOATS:
        masks = Masks.FULL if floats is Floats.BELOW_ONE else Masks.SCATTERED
        yield Trial(axes, usual, next(seeds), floats, masks, Purpose.SPARE_VALUES)


def _distinct(wanted: Iterable[Sizes], axes: Axes, held: Sequence[str] = ()) -> list[Sizes]:
    settled = (axes.settled(sizes, held) for sizes in wanted)
    return list({repr(sorted(sizes.items())): sizes for sizes in settled}.values())


def _layouts(axes: Axes, row: Sequence[int]) -> list[Sizes]:
    in_turn, by_position = axes.in_turn(row), axes.by_position(row)
    if axes.cost(axes.settled(in_turn))[1] > _WORK_FOR_A_SMALL_BATCH:
        in_turn |= dict.fromkeys(axes.batch, 1 + row[0] % 2)
    single = dict.fromkeys(axes.batch, 1)
    return _distinct([in_turn, by_position, in_turn | single, by_position | single], axes)


def _decoding_steps(axes: Axes) -> Iterator[list[Sizes]]:
    """A batch of prompts with no cache, and the next token for a batch with one."""
    if axes.past and isinstance(axes.tokens, str):
        usual = axes.by_position((2, 7))
        for past, tokens in ((0, 9), (19, 1)):
            wanted = usual | {axes.past: past, axes.tokens: tokens}
            yield _distinct([wanted], axes, [axes.past, axes.tokens])


def _long_layouts(axes: Axes, model: ir.Model) -> Iterator[list[Sizes]]:
    weights = sum(tensor.size for tensor in stored_tensors(model))

    def affordable(layouts: list[Sizes]) -> list[Sizes]:
        def fits(sizes: Sizes) -> bool:
            inputs, work = axes.cost(sizes)
            tokens = sizes.get(str(axes.tokens), 1) if not axes.demands.feature_maps else 1
            return (
                inputs <= _MOST_INPUT
                and work <= _MOST_WORK
                and tokens * weights <= _MOST_WEIGHTS_READ
            )

        return list(filter(fits, layouts))

    base = axes.by_position((1, 5)) | dict.fromkeys(axes.batch, 1)
    if lengths := axes.lengths or axes.batch:
        each = round(_LONG ** (1 / axes.most_in_one_input(lengths)))
        long = {axis: axes.size_for_feature_map(axis, each) for axis in lengths}
        if axes.lengths or axes.cost(base | long)[1] <= _WORK_FOR_A_SMALL_BATCH:
            yield affordable(_distinct([base | long], axes))
    by_rows = {
        table.rows: table for table in sorted(axes.demands.tables, key=lambda t: len(t.axes))
    }
    tables = {*by_rows.values(), *(table for table in axes.demands.tables if table.axes)}
    for table in sorted(tables, key=lambda table: (table.rows, sorted(table.axes))):
        yield affordable(list(_to_the_end_of(table, axes, base)))


def _to_the_end_of(table: Table, axes: Axes, base: Sizes) -> Iterator[Sizes]:
    for length in (table.rows - offset for offset in _POSITION_OFFSETS):
        if axes.past:  # a long cache costs far less than a long prompt
            tokens = {axes.tokens: _NEW_TOKENS} if isinstance(axes.tokens, str) else {}
            new = axes.tokens if isinstance(axes.tokens, int) else _NEW_TOKENS
            options = [tokens | {axes.past: max(length - new, 0)}]
        else:
            groups = (sorted(table.axes), sorted({*table.axes, *axes.lengths}))
            options = [
                {axis: axes.size_for_feature_map(axis, length) for axis in group}
                for group in groups
                if group
            ]
        for option in options:
            yield axes.settled(base | option, option)


def advice(graph: ir.Graph) -> str:
    """What to add to the command when no generated input served."""
    shapes = [
        f"--shape {value.name}="
        + ",".join(str(dim) if is_fixed(dim) else "N" for dim in value.shape or [-1])
        for value in required_inputs(graph)
        if value.shape is None or not all(map(is_fixed, value.shape))
    ]
    pins = f", or valid sizes with {' '.join(shapes[:3])}" if shapes else ""
    return f"Give real inputs with --inputs FILE{pins}"

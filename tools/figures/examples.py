"""A call of an op that is small enough to draw."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.errors import InputError
from opwright.ops import catalog
from opwright.ops.builtin.masked_fill.definition import MASKED_FILL
from opwright.ops.builtin.sparse_fill_empty_rows.definition import SPARSE_FILL_EMPTY_ROWS
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.record import NUM_OUTPUTS, Op, Sample

_MOST_ELEMENTS = 1024
_MOST_UNCROPPED = 64
_MOST_PIECES = 64
_COMFORTABLE_SIZE = 48
_CROPPED_LENGTH = 5
# The least rank that each takes, and the axis that it splits.
_SPLIT_AXES = {"hsplit": (1, 1), "vsplit": (2, 0), "dsplit": (3, 2)}


@dataclass(frozen=True)
class Choices:
    """What the user asked for. None leaves the choice to us."""

    shape: tuple[int, ...] | None = None
    sections: int | None = None
    indices: tuple[int, ...] | None = None
    axis: int | None = None
    mask_shape: tuple[int, ...] | None = None
    value: float | None = None
    rows: tuple[int, ...] | None = None

    def allow_only(self, name: str, *allowed: str) -> None:
        for field in fields(self):
            if field.name not in allowed and getattr(self, field.name) is not None:
                raise InputError(f"--{field.name.replace('_', '-')} does not apply to {name}")


@dataclass(frozen=True)
class Example:
    op: Op
    sample: Sample
    outputs: list[Array]


def snake_case(op: Op) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", op.name).lower()


def named(name: str, choices: Choices) -> Example:
    """`name` is an op's, in either case style, or hsplit, vsplit or dsplit."""
    if name in _SPLIT_AXES:
        return _checked(TENSOR_SPLIT, _split_along(name, choices))
    for op in catalog.all_ops():
        if name in (op.name, snake_case(op), op.qualified_name):
            return example_of(op, choices)
    known = ", ".join([*map(snake_case, catalog.all_ops()), *_SPLIT_AXES])
    raise InputError(f"there is no op {name!r}; there are {known}")


def example_of(op: Op, choices: Choices) -> Example:
    if op in _MAKERS:
        return _checked(op, _MAKERS[op](choices))
    choices.allow_only(op.name)
    # Larger samples are a last resort, for an op whose smallest tensors cannot be cropped.
    by_size = (_small_samples(op, most) for most in (_MOST_UNCROPPED, _MOST_ELEMENTS))
    for sample in (each for some in by_size for each in sorted(some, key=_clarity, reverse=True)):
        try:
            example = _checked(op, sample)
        except InputError:  # cropping broke it
            continue
        if all(0 < output.size <= _MOST_ELEMENTS for output in example.outputs):
            return example
    raise InputError(f"{op.name} has no sample that is small enough to draw")


def _checked(op: Op, sample: Sample) -> Example:
    count = sample.attributes.get(NUM_OUTPUTS, len(op.outputs))
    try:
        with np.errstate(all="ignore"):
            return Example(
                op, sample, op.evaluate(sample.inputs, op.keywords(sample.attributes, count))
            )
    except (ValueError, IndexError) as error:
        raise InputError(f"{op.name} refuses this call: {error}") from error


def _small_samples(op: Op, most_uncropped: int) -> Iterator[Sample]:
    """The op's own samples, in float32 if it takes that, with large tensors cropped."""
    if op.samples is None:
        return
    binding = next(
        (each for each in op.bindings() if dtypes.FLOAT32 in each.values()), next(op.bindings())
    )
    for sample in op.samples(np.random.default_rng(0), *binding.values()):
        if sample.raises is None:
            yield Sample(*map(_cropped, sample.inputs), **sample.attributes)
            if all(data is None or data.size <= most_uncropped for data in sample.inputs):
                yield sample  # for an op that fixes a size which cropping would change


def _clarity(sample: Sample) -> tuple[int, int]:
    """A large mask that is neither all true nor all false, and few other inputs."""
    masks = (data for data in sample.inputs if data is not None and data.dtype == dtypes.BOOL)
    shown = sum(mask.size for mask in masks if mask.any() and not mask.all())
    return shown, -len(sample.inputs) * bool(shown)


def _cropped(array: Array | None) -> Array | None:
    if array is None or (
        array.size <= _COMFORTABLE_SIZE and array.ndim <= 2 and max(array.shape, default=0) <= 12
    ):
        return array
    ends = [1] * (array.ndim - 2) + [_CROPPED_LENGTH] * min(array.ndim, 2)
    return array[tuple(map(slice, ends))]


def _drawable(shape: tuple[int, ...]) -> tuple[int, ...]:
    if min(shape, default=0) < 0 or math.prod(max(size, 1) for size in shape) > _MOST_ELEMENTS:
        raise InputError(
            f"cannot draw the shape {list(shape)}: the most is {_MOST_ELEMENTS} elements"
        )
    return shape


def _numbered(shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(_drawable(shape)), dtype=np.float32).reshape(shape)


def _split(shape: tuple[int, ...], axis: int, choices: Choices, sections: int) -> Sample:
    if choices.indices is not None and choices.sections is not None:
        raise InputError("give --sections or --indices, not both")
    sections = sections if choices.sections is None else choices.sections
    count = sections if choices.indices is None else len(choices.indices) + 1
    if not 1 <= count <= _MOST_PIECES:
        raise InputError(f"the number of pieces must be from 1 to {_MOST_PIECES}, not {count}")
    cuts = np.array(sections if choices.indices is None else choices.indices, np.int64)
    return Sample(_numbered(shape), cuts, axis=axis, num_outputs=count)


def _tensor_split(choices: Choices) -> Sample:
    choices.allow_only("tensor_split", "shape", "sections", "indices", "axis")
    return _split(choices.shape or (7, 4), choices.axis or 0, choices, sections=3)


def _split_along(name: str, choices: Choices) -> Sample:
    choices.allow_only(name, "shape", "sections", "indices")
    least_rank, axis = _SPLIT_AXES[name]
    shape = choices.shape or ((2, 3, 4) if name == "dsplit" else (4, 6))
    if len(shape) < least_rank:
        raise InputError(f"{name} needs at least {least_rank} axes, not {len(shape)}")
    return _split(shape, min(axis, len(shape) - 1), choices, sections=2)


def _masked_fill(choices: Choices) -> Sample:
    choices.allow_only("masked_fill", "shape", "mask_shape", "value")
    x = _numbered(choices.shape or (4, 5))
    shape = _drawable(choices.mask_shape or x.shape)
    # Causal if it is a matrix, and else padding.
    rows, columns = (1, *shape)[-2:]
    if rows > 1 and columns > 1:
        mask = ~np.tri(rows, columns, dtype=bool)
    else:
        mask = np.arange(rows * columns).reshape(shape[-2:]) >= rows * columns * 0.6
    with np.errstate(over="ignore"):
        value = np.float32(-np.inf if choices.value is None else choices.value)
    return Sample(x, np.broadcast_to(mask, shape), value)


def _sparse_fill_empty_rows(choices: Choices) -> Sample:
    choices.allow_only("sparse_fill_empty_rows", "shape", "rows", "value")
    shape = _drawable(choices.shape or (5, 4))
    rows = choices.rows
    if rows is None:
        rows = tuple(row for row in (0, 1, 1, 3) if row < shape[0])
    indices = np.zeros(_drawable((len(rows), len(shape))), np.int64)
    indices[:, 0] = rows
    if len(shape) > 1:
        indices[:, -1] = np.arange(1, len(rows) + 1) % max(shape[-1], 1)
    values = 10 * (1 + _numbered((len(rows),)))
    return Sample(indices, values, np.array(shape), np.float32(choices.value or 0))


_MAKERS: dict[Op, Callable[[Choices], Sample]] = {
    TENSOR_SPLIT: _tensor_split,
    MASKED_FILL: _masked_fill,
    SPARSE_FILL_EMPTY_ROWS: _sparse_fill_empty_rows,
}

"""Inputs for a model: checking the user's, and generating some."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.dtypes import Array, Data, DType
from opwright.models.errors import InputError
from opwright.models.graphs import element_type, op_name, required_inputs

LARGEST_GENERATED_INPUT = 1 << 28

# Each row gives the dynamic axes their sizes, in turn. Distinct odd sizes expose mixed-up axes
# and remainders; equal ones suit models that tie axes together without naming them alike.
_AXIS_SIZES = ((2, 7, 5, 3, 11), (3, 12, 6, 4, 8), (1,), (6,), (2, 37, 9, 4, 3))
# For models that refuse those, such as ones that halve an image five times.
_SPARE_AXIS_SIZES = ((2,), (3,), (4,), (12,), (1, 64, 64, 64, 64), (1, 3, 64, 64), (2, 3, 96, 96))

# Sparse indices must lie inside a shape that is an input too, so here shapes take a higher range.
_INSIDE_SHAPES, _SHAPE_SIZES = (0, 4), (4, 8)
_INTEGER_RANGES = (None, _INSIDE_SHAPES, (0, 2), (1, 2), (0, 1))

_INDEX_PRESERVING_OPS = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


def conform(feeds: Mapping[str, Data], graph: ir.Graph) -> dict[str, Data]:
    """Check names, dtypes and shapes. A dtype is converted only where no value changes."""
    inputs = {value.name or "": value for value in graph.inputs}
    if unknown := [name for name in feeds if name not in inputs]:
        raise InputError(f"the model has no input {unknown[0]!r}; it takes {', '.join(inputs)}")
    if missing := [value.name for value in required_inputs(graph) if value.name not in feeds]:
        raise InputError(f"no value was given for the input {missing[0]!r}")
    return {
        name: data
        if isinstance(inputs[name].type, ir.SequenceType) or isinstance(data, dict)
        else _conform_tensor(np.asarray(data), inputs[name])
        for name, data in feeds.items()
    }


def _conform_tensor(array: Array, value: ir.Value) -> Array:
    _check_shape(array.shape, value)
    dtype = element_type(value)
    if dtype is None or array.dtype == dtype:
        return array
    if array.dtype.kind == "V" and array.itemsize == dtype.itemsize and not array.dtype.fields:
        # This is how np.save stores bfloat16.
        return array.view(dtype)
    if (array.dtype.kind in "OUS") == (dtype == dtypes.STRING):
        with np.errstate(all="ignore"):
            converted = array.astype(str).astype(dtype) if dtype.hasobject else array.astype(dtype)
            if dtype.hasobject or np.all((converted == array) | (array != array)):
                return converted
    raise InputError(
        f"the input {value.name!r} must be {dtypes.name_of(dtype)}, and converting the given "
        f"{dtypes.name_of(array.dtype)} would change its values"
    )


def _check_shape(shape: Sequence[int], value: ir.Value) -> None:
    if value.shape is None:
        return
    fits = len(shape) == len(value.shape) and all(
        not _is_fixed(dim) or dim == size for dim, size in zip(value.shape, shape, strict=True)
    )
    if not fits:
        raise InputError(f"the input {value.name!r} has shape {value.shape}, not {list(shape)}")


def _is_fixed(dim: int | ir.SymbolicDim) -> bool:
    # Some exporters write -1 for a dynamic axis.
    return isinstance(dim, int) and dim >= 0


@dataclass(frozen=True)
class Trial:
    """One size for each dynamic axis, and ways to fill the inputs, boldest first."""

    graph: ir.Graph
    shapes: dict[str, tuple[int, ...]]
    seed: int
    is_spare: bool

    def feeds(self) -> Iterator[dict[str, Data]]:
        inputs = required_inputs(self.graph)
        has_integers = any(element_type(value) in dtypes.INTEGERS for value in inputs)
        # Nothing says which integers a model accepts, so try narrower ranges in turn.
        for integer_range in _INTEGER_RANGES if has_integers else (None,):
            random = np.random.default_rng(self.seed)
            yield {
                value.name or "": self._generate(value, integer_range, random) for value in inputs
            }

    def _generate(
        self, value: ir.Value, integer_range: tuple[int, int] | None, random: np.random.Generator
    ) -> Data:
        dtype, shape = element_type(value), self.shapes[value.name or ""]
        if dtype is None:
            raise InputError(f"the input {value.name!r} is not a tensor of a known type")
        if math.prod(shape) > LARGEST_GENERATED_INPUT:
            raise InputError(f"the input {value.name!r} is too large to generate: {list(shape)}")
        if isinstance(value.type, ir.SequenceType):
            return [random_array(random, shape, dtype) for _ in range(3)]
        if dtype == dtypes.BOOL or "mask" in (value.name or "").lower():
            return _mask(random, shape, self.seed).astype(dtype)
        if dtype in dtypes.INTEGERS:
            if integer_range == _INSIDE_SHAPES and "shape" in (value.name or "").lower():
                integer_range = _SHAPE_SIZES
            low, high = integer_range or _integer_range(value, dtype, shape)
            return np.asarray(random.integers(low, high, shape)).astype(dtype)
        return random_array(random, shape, dtype)


def trials(graph: ir.Graph, fixed: Mapping[str, int | Sequence[int]]) -> Iterator[Trial]:
    """Trials at several sizes. `fixed` pins an input's whole shape, or a named axis."""
    inputs = {value.name or "": value for value in required_inputs(graph)}
    pinned_axes, pinned_shapes = _split_pins(inputs, fixed)
    spare_trials = []
    for seed, row in enumerate(_AXIS_SIZES + _SPARE_AXIS_SIZES):
        sizes, axes = itertools.cycle(row), dict(pinned_axes)
        shapes = {
            name: pinned_shapes[name] if name in pinned_shapes else _sized(value, axes, sizes)
            for name, value in inputs.items()
        }
        yield Trial(graph, shapes, seed, is_spare=seed >= len(_AXIS_SIZES))
        if spanning := _mask_over_cache(inputs, shapes, fixed):
            spare_trials.append(Trial(graph, shapes | spanning, seed, is_spare=True))
    yield from spare_trials


def _mask_over_cache(
    inputs: Mapping[str, ir.Value], shapes: Mapping[str, tuple[int, ...]], fixed: Collection[str]
) -> dict[str, tuple[int, ...]]:
    """A decoder's mask spans its cache and its new tokens, whatever its axis is called."""
    axes = {
        name: {
            str(dim): size
            for dim, size in zip(value.shape or (), shapes[name], strict=False)
            if not _is_fixed(dim)
        }
        for name, value in inputs.items()
    }
    for name, own in axes.items():
        others = {
            axis: size for other in axes if other != name for axis, size in axes[other].items()
        }
        lengths = [size for axis, size in others.items() if axis not in own]
        if (
            "mask" in name.lower()
            and name not in fixed
            and own.keys() - others
            and len(lengths) == 2
        ):
            return {name: (*shapes[name][:-1], sum(lengths))}
    return {}


def _split_pins(
    inputs: Mapping[str, ir.Value], fixed: Mapping[str, int | Sequence[int]]
) -> tuple[dict[str, int], dict[str, tuple[int, ...]]]:
    axis_names = {str(dim) for value in inputs.values() for dim in value.shape or ()}
    axes: dict[str, int] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, given in fixed.items():
        sizes = (given,) if isinstance(given, int) else tuple(given)
        if name in inputs:
            _check_shape(sizes, inputs[name])
            shapes[name] = sizes
            axes |= dict(zip(map(str, inputs[name].shape or ()), sizes, strict=False))
        elif name in axis_names and len(sizes) == 1:
            axes[name] = sizes[0]
        else:
            raise InputError(f"{name!r} is neither an input nor one of their dynamic axes")
    return axes, shapes


def _sized(value: ir.Value, axes: dict[str, int], sizes: Iterator[int]) -> tuple[int, ...]:
    def size(dim: int | ir.SymbolicDim) -> int:
        if isinstance(dim, int):
            return dim if dim >= 0 else next(sizes)
        if dim.value is None:
            return next(sizes)
        if dim.value not in axes:
            # An axis such as "past_length + length" follows from the ones that it names.
            terms = [term.strip() for term in dim.value.split("+")]
            known = [int(term) if term.isdecimal() else axes.get(term, -1) for term in terms]
            axes[dim.value] = sum(known) if min(known) >= 0 else next(sizes)
        return axes[dim.value]

    return (next(sizes), next(sizes)) if value.shape is None else tuple(map(size, value.shape))


def _mask(random: np.random.Generator, shape: tuple[int, ...], seed: int) -> Array:
    """Alternately scattered and padded on the right; never the same throughout."""
    if math.prod(shape) <= 1:
        return np.full(shape, seed % 2 == 0)
    if seed % 2 and shape[-1] > 1:
        return np.asarray(np.arange(shape[-1]) < random.integers(1, shape[-1], (*shape[:-1], 1)))
    mask = random.random(shape) < 0.5
    mask.flat[0], mask.flat[-1] = True, False
    return mask


def _integer_range(value: ir.Value, dtype: DType, shape: tuple[int, ...]) -> tuple[int, int]:
    if rows := _smallest_table_indexed_by(value):
        return 0, rows
    if dtype.itemsize >= 4 and len(shape) <= 1:
        return 1, 6  # likely counts or positions
    limits = np.iinfo(dtype)
    return max(limits.min, -128), min(limits.max, 255) + 1


def _smallest_table_indexed_by(value: ir.Value) -> int | None:
    sizes = []
    for node, position in value.uses():
        table = node.inputs[0]
        if op_name(node) in ("Gather", "aten::embedding") and position == 1:
            if table is not None and table.const_value is not None and table.const_value.shape:
                axis = node.attributes.get_int("axis", 0) or 0
                sizes.append(table.const_value.shape.numpy()[axis])
        elif node.op_type in _INDEX_PRESERVING_OPS and position == 0:
            sizes.append(_smallest_table_indexed_by(node.outputs[0]) or 0)
    return min(filter(None, sizes), default=None)


def random_array(random: np.random.Generator, shape: Sequence[int], dtype: DType) -> Array:
    """Normal floats, integers over the type's whole range, even bools or short words."""
    if dtype == dtypes.BOOL:
        return np.asarray(random.random(shape) < 0.5)
    if dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        return np.asarray(random.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    if dtype == dtypes.STRING:
        return np.asarray(random.choice(["", "a", "two words", "größe"], shape)).astype(object)
    precision = np.float64 if dtype == dtypes.FLOAT64 else np.float32
    return np.asarray(random.standard_normal(shape, precision)).astype(dtype, copy=False)

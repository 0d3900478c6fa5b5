"""Inputs for a model: checking the user's, and drawing random tensors."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.dtypes import Array, Data, DType
from opwright.models.errors import InputError
from opwright.models.graphs import element_type, required_inputs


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
    check_shape(array.shape, value)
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


def check_shape(shape: Sequence[int], value: ir.Value) -> None:
    if not fits(shape, value):
        raise InputError(f"the input {value.name!r} has shape {value.shape}, not {list(shape)}")


def fits(shape: Sequence[int], value: ir.Value) -> bool:
    if value.shape is None:
        return True
    return len(shape) == len(value.shape) and all(
        not is_fixed(dim) or dim == size for dim, size in zip(value.shape, shape, strict=True)
    )


def is_fixed(dim: int | ir.SymbolicDim) -> bool:
    # Some exporters write -1 for a dynamic axis.
    return isinstance(dim, int) and dim >= 0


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

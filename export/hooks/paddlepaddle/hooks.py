"""Paddle's splits and masked_fill, in the static ops that paddle2onnx translates rightly."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from paddle.jit.dy2static.parameter_recorder import _global_inplace_map
from paddle.utils.decorator_utils import tensor_split_decorator

from opwright.ops.shapes import Dims, broadcast

_END = np.iinfo(np.int32).max
_PADDLE_TENSOR_SPLIT = paddle.tensor_split
_PADDLE_MASKED_FILL = paddle.masked_fill
_PADDLE_MASKED_FILL_ = paddle.masked_fill_


@contextlib.contextmanager
def hooked() -> Iterator[None]:
    """Replace the functions wherever they were imported. hsplit and its kin call tensor_split."""
    replacements: dict[int, Callable[..., Any]] = {
        id(_PADDLE_TENSOR_SPLIT): tensor_split_decorator(_tensor_split),
        id(_PADDLE_MASKED_FILL): _masked_fill,
        id(_PADDLE_MASKED_FILL_): _masked_fill_in_place,
    }
    for replacement in replacements.values():
        paddle.jit.not_to_static(replacement)
    modules = [module for name, module in list(sys.modules.items()) if name != __name__]
    places = [
        (owner, name, value)
        for owner in (*modules, paddle.pir.Value)
        for name, value in list(getattr(owner, "__dict__", {}).items())
        if id(value) in replacements
    ]
    try:
        for owner, name, value in places:
            setattr(owner, name, replacements[id(value)])
        yield
    finally:
        for owner, name, value in places:
            setattr(owner, name, value)


def _tensor_split(x: Any, num_or_indices: Any, axis: int = 0, name: str | None = None) -> Any:
    if paddle.in_dynamic_mode():
        return _PADDLE_TENSOR_SPLIT(x, num_or_indices, axis)
    axis %= x.ndim
    length = x.shape[axis] if x.shape[axis] >= 0 else paddle.shape(x)[axis]
    if isinstance(num_or_indices, int):
        count = num_or_indices
        sizes = ((length + (count - 1 - piece)) // count for piece in range(count - 1))
        bounds = list(itertools.pairwise([0, *itertools.accumulate(sizes), _END]))
    else:
        # Paddle adds the length to a negative index, and so does the slice that it then takes.
        edges = [0, *(_from_start(index, length) for index in num_or_indices), _END]
        bounds = [(start, _larger(start, end)) for start, end in itertools.pairwise(edges)]
    return [paddle.slice(x, [axis], [start], [end]) for start, end in bounds]


def _from_start(index: Any, length: Any) -> Any:
    if isinstance(index, int):
        return index if index >= 0 else length + index
    index = index.astype("int64")
    return index + (index < 0).astype("int64") * length


def _larger(left: Any, right: Any) -> Any:
    if isinstance(left, int) and isinstance(right, int):
        return max(left, right)
    return paddle.maximum(
        *(paddle.full([], x, "int64") if isinstance(x, int) else x for x in (left, right))
    )


def _masked_fill(x: Any, mask: Any, value: Any, name: str | None = None) -> Any:
    if paddle.in_dynamic_mode():
        return _PADDLE_MASKED_FILL(x, mask, value)
    if np.isscalar(value):
        value = _exactly(value, x.dtype)
    # paddle.where broadcasts by adding zeros, which loses -0.0 and has no bool form. The bare op
    # wants equal shapes, but becomes ONNX's Where, which does not. So we declare equal shapes.
    shape = [-1 if size is None else size for size in broadcast(_dims(x), _dims(mask))]
    operands = [paddle.assign(each) for each in (mask.astype("bool"), value.astype(x.dtype), x)]
    for operand in operands:
        operand.set_shape(shape)
    return paddle._C_ops.where(*operands)


def _dims(tensor: Any) -> Dims:
    return tuple(None if size < 0 else size for size in tensor.shape)


def _masked_fill_in_place(x: Any, mask: Any, value: Any, name: str | None = None) -> Any:
    if paddle.in_dynamic_mode():
        return _PADDLE_MASKED_FILL_(x, mask, value)
    filled = _masked_fill(x, mask, value)
    # As for `x[index] = value`, later reads of the name get the new tensor.
    _global_inplace_map.add(paddle.static.default_main_program(), x, filled)
    return filled


def _exactly(number: Any, dtype: Any) -> Any:
    """The number as eager Paddle converts it."""
    with paddle.base.dygraph.guard():
        converted = paddle.full([], number, dtype.name.lower())
        wide = converted.astype("float64" if converted.is_floating_point() else "int64").numpy()
    if wide.dtype == np.float64 or abs(int(wide)) <= 2**53:
        return paddle.assign(wide.reshape(1)).reshape([])
    # A saved program holds its constants as doubles.
    high, low, base = (
        paddle.full([], part, "int64") for part in (*divmod(int(wide), 2**32), 2**32)
    )
    return high * base + low

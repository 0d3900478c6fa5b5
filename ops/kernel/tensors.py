"""A kernel's inputs and outputs: views of onnxruntime's own buffers."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import overload

from opwright.models.dtypes import Array
from opwright.ops.kernel.failure import emit_status_check
from opwright.ops.kernel.native import (
    OPTIONS,
    WORD,
    address_of,
    array_at,
    emit_api_call,
    emit_words,
    intrinsic,
    jit,
)
from opwright.ops.kernel.scope import Context, scratch
from opwright.ops.machine.abi import Slot
from opwright.ops.shapes import require


class Tensor(NamedTuple):
    data: Array
    """Flat, so that one compiled kernel serves every rank."""
    shape: Array


@intrinsic
def call(typing: Any, ctx: Any, slot: Any, words: Any) -> Any:
    """Call a function of onnxruntime that cannot fail."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arguments = emit_words(context, builder, words, values[2])
        return emit_api_call(builder, builder.extract_value(values[0], 0), values[1], arguments)

    return types.int64(ctx, slot, words), emit


@intrinsic
def fetch(typing: Any, ctx: Any, slot: Any, words: Any) -> Any:
    """Call a function of onnxruntime whose last parameter receives a word."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = cgutils.alloca_once_value(builder, WORD(0))
        arguments = [
            *emit_words(context, builder, words, values[2]),
            builder.ptrtoint(result, WORD),
        ]
        status = emit_api_call(builder, builder.extract_value(values[0], 0), values[1], arguments)
        emit_status_check(context, builder, status)
        return builder.load(result)

    return types.int64(ctx, slot, words), emit


@jit
def product(sizes: Array, start: int, stop: int) -> int:
    result = 1
    for axis in range(start, stop):
        result *= sizes[axis]
    return result


@jit
def locate_input(ctx: Context, index: int) -> tuple[int, int, Array]:
    """The address, the element count and the shape of an input."""
    value = fetch(ctx, Slot.KernelContext_GetInput, (ctx.handle, index))
    require(value != 0, "input {} is missing", index)
    info = fetch(ctx, Slot.GetTensorTypeAndShape, (value,))
    shape = scratch(ctx, fetch(ctx, Slot.GetDimensionsCount, (info,)), np.int64)
    call(ctx, Slot.GetDimensions, (info, address_of(shape), shape.size))
    call(ctx, Slot.ReleaseTensorTypeAndShapeInfo, (info,))
    return fetch(ctx, Slot.GetTensorMutableData, (value,)), product(shape, 0, shape.size), shape


@jit
def locate_output(ctx: Context, index: int, shape: Any) -> tuple[bool, int, int]:
    """Whether the node has this output, its address if so, and its element count."""
    sizes = scratch(ctx, len(shape), np.int64)
    for axis in range(len(shape)):
        sizes[axis] = shape[axis]
        require(sizes[axis] >= 0, "output {} cannot have an axis of size {}", index, sizes[axis])
    arguments = (ctx.handle, index, address_of(sizes), sizes.size)
    value = fetch(ctx, Slot.KernelContext_GetOutput, arguments)
    address = fetch(ctx, Slot.GetTensorMutableData, (value,)) if value else 0
    return value != 0, address, product(sizes, 0, sizes.size)


@jit
def output(ctx: Context, index: int, shape: Any, dtype: Any) -> Array:
    """Allocate an output, given its shape as an array or a tuple, and return it flat."""
    is_wanted, address, count = locate_output(ctx, index, shape)
    return array_at(address, count, dtype) if is_wanted else scratch(ctx, count, dtype)


@jit
def or_empty(ctx: Context, tensor: Tensor | None, dtype: Any) -> Tensor:
    """An absent input as one with no data and no axes, so that one compiled loop serves both."""
    if tensor is None:
        return Tensor(scratch(ctx, 0, dtype), scratch(ctx, 0, np.int64))
    return tensor


def if_any_given(inputs: tuple[Any, ...], function: Any, arguments: tuple[Any, ...]) -> Any:
    """`function(*arguments)`, or None if all of `inputs` are. An `if` would give an Optional."""
    return None if all(each is None for each in inputs) else function(*arguments)


@overload(if_any_given, jit_options=OPTIONS, strict=False)  # type: ignore[untyped-decorator]
def _if_any_given(inputs: Any, function: Any, arguments: Any) -> Any:
    if all(each is types.none for each in inputs):
        return lambda inputs, function, arguments: None
    return lambda inputs, function, arguments: function(*arguments)


@jit
def check_residual(residual: Tensor | None, shape: Array) -> None:
    if residual is not None:
        is_alike = residual.shape.size == shape.size
        for axis in range(shape.size):
            is_alike = is_alike and residual.shape[axis] == shape[axis]
        require(is_alike, "residual must have the shape of the result")

"""Memory that a node keeps from run to run, for what follows from its constant inputs alone."""

from typing import Any

import numpy as np
from numba import types

from opwright.models.dtypes import Array
from opwright.ops.kernel.native import (
    BYTES,
    CACHE_LINE,
    WORD,
    array_at,
    emit_c_call,
    intrinsic,
    jit,
)
from opwright.ops.kernel.scope import Context
from opwright.ops.machine.abi import State

_NOT_READY = 1


@intrinsic
def _exchange(typing: Any, place: Any, expected: Any, new: Any) -> Any:
    """Store `new` if the word is `expected`, and give what it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = builder.inttoptr(values[0], WORD.as_pointer())
        return builder.extract_value(builder.cmpxchg(word, *values[1:], "seq_cst"), 0)

    return types.int64(types.int64, types.int64, types.int64), emit


@intrinsic
def _malloc(typing: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(emit_c_call(builder, "malloc", BYTES, values), WORD)

    return types.int64(types.int64), emit


@jit
def is_constant(ctx: Context, index: int) -> bool:
    """Whether this input is the same on every run. An initializer that may be fed is not."""
    return bool(array_at(ctx.state + 8 * State.CONSTANT_INPUTS.value, 1, np.int64)[0] >> index & 1)


@jit
def kept(ctx: Context, count: int, dtype: Any, fill: Any, arguments: tuple[Any, ...]) -> Array:
    """The node's one array, which the first run fills with `fill(ctx, array, *arguments)`.

    It is empty while another run is filling it, and if there was no memory for it.
    """
    place = ctx.state + 8 * State.KEPT.value
    block = _exchange(place, 0, _NOT_READY)
    if block == 0:
        block = _malloc(count * array_at(0, 0, dtype).itemsize + CACHE_LINE)
        _exchange(place, _NOT_READY, block | _NOT_READY)
        if block:
            fill(ctx, array_at((block + CACHE_LINE - 1) & -CACHE_LINE, count, dtype), *arguments)
            _exchange(place, block | _NOT_READY, block)
    is_ready = block != 0 and block & _NOT_READY == 0
    return array_at((block + CACHE_LINE - 1) & -CACHE_LINE, count if is_ready else 0, dtype)

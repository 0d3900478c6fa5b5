"""The scope of a kernel or of one parallel task: it owns scratch memory and catches failures."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from opwright.models.dtypes import Array
from opwright.ops.kernel.native import (
    BYTES,
    CACHE_LINE,
    OPTIONS,
    WORD,
    array_at,
    emit_c_call,
    emit_jit_call,
    intrinsic,
)
from opwright.ops.shapes import require


class Context(NamedTuple):
    api: int
    handle: int
    """The OrtKernelContext."""
    blocks: int
    """The address of the head of a list of scratch blocks."""


CONTEXT_TYPE = types.NamedUniTuple(types.int64, len(Context._fields), Context)


@intrinsic
def _allocate(typing: Any, ctx: Any, size: Any) -> Any:
    """A block whose first word links it into the scope's list, or 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block = builder.ptrtoint(emit_c_call(builder, "malloc", BYTES, [values[1]]), WORD)
        with cgutils.if_likely(builder, builder.icmp_unsigned("!=", block, WORD(0))):
            head = builder.inttoptr(builder.extract_value(values[0], 2), WORD.as_pointer())
            builder.store(builder.load(head), builder.inttoptr(block, WORD.as_pointer()))
            builder.store(block, head)
        return block

    return types.int64(ctx, types.int64), emit


def scratch(ctx: Context, count: int, dtype: Any) -> Array:
    """Uninitialised memory. In a kernel it is aligned, and lasts until the kernel or task ends."""
    return np.empty(count, dtype)


def _scratch_in_kernel(ctx: Context, count: int, dtype: Any) -> Array:
    require(0 <= count < 2**56, "cannot allocate {} elements", count)
    size = count * array_at(0, 0, dtype).itemsize
    block = _allocate(ctx, size + 2 * CACHE_LINE)
    require(block != 0, "out of memory: cannot allocate {} bytes", size)
    return array_at((block + 8 + CACHE_LINE - 1) & -CACHE_LINE, count, dtype)


overload(scratch, jit_options=OPTIONS, strict=False)(lambda ctx, count, dtype: _scratch_in_kernel)


def emit_scoped_call(
    context: Any,
    builder: Any,
    function: Any,
    signature: Any,
    api: Any,
    handle: Any,
    rest: Sequence[Any],
) -> Any:
    """Emit `function(ctx, *rest)` in a new scope. The result is a failure's address, or 0."""
    convention = context.call_conv
    # Numba returns a failure from the calling function. This extra caller lets us catch it.
    caller_type = convention.get_function_type(types.none, signature.args)
    caller = ir.Function(builder.module, caller_type, builder.module.get_unique_name("scoped"))
    caller.linkage = "internal"
    inner = ir.IRBuilder(caller.append_basic_block())
    arguments = convention.decode_arguments(inner, signature.args, caller)
    emit_jit_call(context, inner, function, signature, arguments)
    convention.return_native_none(inner)

    head = cgutils.alloca_once_value(builder, WORD(0))
    ctx = context.make_tuple(builder, CONTEXT_TYPE, [api, handle, builder.ptrtoint(head, WORD)])
    status, _ = convention.call_function(builder, caller, types.none, signature.args, [ctx, *rest])
    _emit_release(builder, head)
    return builder.select(status.is_user_exc, builder.ptrtoint(status.excinfoptr, WORD), WORD(0))


def _emit_release(builder: Any, head: Any) -> None:
    check, release, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(check)
    builder.position_at_end(check)
    block = builder.load(head)
    builder.cbranch(builder.icmp_unsigned("!=", block, WORD(0)), release, done)
    builder.position_at_end(release)
    builder.store(builder.load(builder.inttoptr(block, WORD.as_pointer())), head)
    emit_c_call(builder, "free", ir.VoidType(), [builder.inttoptr(block, BYTES)])
    builder.branch(check)
    builder.position_at_end(done)

"""The scope of a kernel or of one parallel task: it owns scratch memory and catches failures."""

from collections.abc import Sequence
from enum import IntEnum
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
    emit_indirect_call,
    emit_jit_call,
    intrinsic,
    jit,
)
from opwright.ops.machine.abi import Slot
from opwright.ops.shapes import require


class Context(NamedTuple):
    api: int
    handle: int
    """The OrtKernelContext."""
    blocks: int
    """The address of the scope's frame.

    That holds the head of a list of scratch blocks, then how much of its own memory is in use, and
    a cache line later that memory.
    """
    state: int
    """The address of the node's `State`, or 0 in a parallel task."""


CONTEXT_TYPE = types.NamedUniTuple(types.int64, len(Context._fields), Context)


# Shapes and other small arrays come from the stack, because a short node would feel each malloc.
_FRAME_BYTES = 4096


class _Block(IntEnum):
    """The words that a block starts with. Only one with a function has its arguments."""

    EARLIER = 0
    FUNCTION = 1
    FIRST_ARGUMENT = 2
    SECOND_ARGUMENT = 3


def _field(builder: Any, block: Any, field: _Block) -> Any:
    return builder.gep(builder.inttoptr(block, WORD.as_pointer()), [WORD(field.value)])


@intrinsic
def _allocate(typing: Any, ctx: Any, size: Any) -> Any:
    """A block that is in the scope's list, or 0. See `_Block` for its first words."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        block = builder.ptrtoint(emit_c_call(builder, "malloc", BYTES, [values[1]]), WORD)
        with cgutils.if_likely(builder, builder.icmp_unsigned("!=", block, WORD(0))):
            head = builder.inttoptr(builder.extract_value(values[0], 2), WORD.as_pointer())
            builder.store(builder.load(head), _field(builder, block, _Block.EARLIER))
            builder.store(WORD(0), _field(builder, block, _Block.FUNCTION))
            builder.store(block, head)
        return block

    return types.int64(ctx, types.int64), emit


def scratch(ctx: Context, count: int, dtype: Any) -> Array:
    """Uninitialised memory. In a kernel it is aligned, and lasts until the kernel or task ends."""
    return np.empty(count, dtype)


def _scratch_in_kernel(ctx: Context, count: int, dtype: Any) -> Array:
    require(0 <= count < 2**56, "cannot allocate {} elements", count)
    size = count * array_at(0, 0, dtype).itemsize
    used = array_at(ctx.blocks + 8, 1, np.int64)
    if used[0] + size <= _FRAME_BYTES:
        start, used[0] = used[0], (used[0] + size + CACHE_LINE - 1) & -CACHE_LINE
        return array_at(ctx.blocks + CACHE_LINE + start, count, dtype)
    block = _allocate(ctx, size + 2 * CACHE_LINE)
    require(block != 0, "out of memory: cannot allocate {} bytes", size)
    return array_at((block + 16 + CACHE_LINE - 1) & -CACHE_LINE, count, dtype)


overload(scratch, jit_options=OPTIONS, strict=False)(lambda ctx, count, dtype: _scratch_in_kernel)


@jit
def when_done(ctx: Context, slot: Slot, first: int, second: int) -> None:
    """Call a function of onnxruntime when the scope ends, even in failure. The last goes first."""
    block = _allocate(ctx, 32)
    require(block != 0, "out of memory")
    words = array_at(block, 4, np.int64)
    words[_Block.FUNCTION.value] = array_at(ctx.api + 8 * slot, 1, np.int64)[0]
    words[_Block.FIRST_ARGUMENT.value], words[_Block.SECOND_ARGUMENT.value] = first, second


def emit_scoped_call(
    context: Any,
    builder: Any,
    function: Any,
    signature: Any,
    node: tuple[Any, Any, Any],
    rest: Sequence[Any],
) -> Any:
    """Emit `function(ctx, *rest)` in a new scope. The result is a failure's address, or 0.

    `node` is the context's api, handle and state.
    """
    convention = context.call_conv
    # Numba returns a failure from the calling function. This extra caller lets us catch it.
    caller_type = convention.get_function_type(types.none, signature.args)
    caller = ir.Function(builder.module, caller_type, builder.module.get_unique_name("scoped"))
    caller.linkage = "internal"
    inner = ir.IRBuilder(caller.append_basic_block())
    arguments = convention.decode_arguments(inner, signature.args, caller)
    emit_jit_call(context, inner, function, signature, arguments)
    convention.return_native_none(inner)

    head = cgutils.alloca_once(builder, WORD, (CACHE_LINE + _FRAME_BYTES) // 8)
    head.align = CACHE_LINE
    for word in range(2):
        builder.store(WORD(0), builder.gep(head, [WORD(word)]))
    (api, handle, state), blocks = node, builder.ptrtoint(head, WORD)
    ctx = context.make_tuple(builder, CONTEXT_TYPE, [api, handle, blocks, state])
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
    builder.store(builder.load(_field(builder, block, _Block.EARLIER)), head)
    function = builder.load(_field(builder, block, _Block.FUNCTION))
    with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", function, WORD(0))):
        fields = _Block.FIRST_ARGUMENT, _Block.SECOND_ARGUMENT
        emit_indirect_call(
            builder, function, [builder.load(_field(builder, block, each)) for each in fields]
        )
    emit_c_call(builder, "free", ir.VoidType(), [builder.inttoptr(block, BYTES)])
    builder.branch(check)
    builder.position_at_end(done)

"""Moving elements about: short or long runs, within the caches or past them."""

from typing import Any

from llvmlite import ir
from numba import types

from opwright.models.dtypes import Array
from opwright.ops.kernel import simd
from opwright.ops.kernel.native import (
    BYTES,
    CACHE_LINE,
    WORD,
    address_of,
    emit_c_call,
    intrinsic,
    jit,
    jit_inline,
)
from opwright.ops.kernel.simd import VECTOR_BYTES
from opwright.ops.machine.machines import tuned_for

# An output this large does not fit in the last cache beside its input, and writing through the
# caches would first read every line.
STREAMING_BYTES = tuned_for().last_cache_bytes * 3 // 4
# Waking another thread costs about as much as moving this much.
_SMALLEST_TASK_BYTES = 64 << 10
_LARGEST_TASK_BYTES = 512 << 10
_TASKS_WANTED = 16


@jit
def task_bytes(total_bytes: int) -> int:
    """How much of a memory-bound job to give each task."""
    return min(max(total_bytes // _TASKS_WANTED, _SMALLEST_TASK_BYTES), _LARGEST_TASK_BYTES)


@jit
def copy(target: Array, target_start: int, source: Array, source_start: int, count: int) -> None:
    lanes = simd.lanes_of(target)
    if count < lanes:
        simd.store_first(
            target, target_start, simd.load_first(source, source_start, lanes, count), count
        )
        return
    last = count - lanes  # overlaps the vector before it, which spares a tail
    for offset in range(0, last, lanes):
        simd.store(target, target_start + offset, simd.load(source, source_start + offset, lanes))
    simd.store(target, target_start + last, simd.load(source, source_start + last, lanes))


@jit
def fill(target: Array, start: int, value: Any, count: int) -> None:
    lanes = simd.lanes_of(target)
    vector = simd.splat(value, lanes)
    if count < lanes:
        simd.store_first(target, start, vector, count)
        return
    for offset in range(0, count - lanes, lanes):
        simd.store(target, start + offset, vector)
    simd.store(target, start + count - lanes, vector)


@jit
def is_aligned(array: Array, index: int) -> bool:
    return bool((address_of(array) + index * array.itemsize) % VECTOR_BYTES == 0)


@jit
def copy_streaming(
    target: Array, target_start: int, source: Array, source_start: int, count: int
) -> None:
    """Copy past the caches. The task must end with `simd.fence`."""
    lanes = simd.lanes_of(target)
    head = -(address_of(target) // target.itemsize + target_start) % lanes
    body = max(count - head, 0) // lanes * lanes
    if body == 0 or not is_aligned(target, target_start + head):
        head, body = count, 0
    copy(target, target_start, source, source_start, head)
    for offset in range(head, head + body, lanes):
        simd.stream(target, target_start + offset, simd.load(source, source_start + offset, lanes))
    done = head + body
    copy(target, target_start + done, source, source_start + done, count - done)


@intrinsic
def _prefetch_line(typing: Any, address: Any, will_write: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Whether to write, which cache (3 is the nearest), and that it is data rather than code.
        hints = (1, 3, 1) if will_write.literal_value else (0, 2, 1)
        arguments = [builder.inttoptr(values[0], BYTES), *map(ir.IntType(32), hints)]
        emit_c_call(builder, "llvm.prefetch.p0", ir.VoidType(), arguments)
        return context.get_dummy_value()

    return types.none(types.int64, will_write), emit


@intrinsic
def _item_bytes(typing: Any, array: Any) -> Any:
    """`array.itemsize` as a constant."""

    def emit(context: Any, *_: Any) -> Any:
        return WORD(context.get_abi_sizeof(context.get_data_type(array.dtype)))

    return types.int64(array), emit


@jit_inline
def prefetch(array: Array, start: int, count: int) -> None:
    """Start fetching these elements. It is only a hint, so they may lie outside the array."""
    first = address_of(array) + start * _item_bytes(array)
    for offset in range(0, count * _item_bytes(array), CACHE_LINE):
        _prefetch_line(first + offset, False)


@jit_inline
def prefetch_to_write(array: Array, index: int) -> None:
    _prefetch_line(address_of(array) + index * array.itemsize, True)

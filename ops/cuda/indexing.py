"""Finding the elements of a broadcast or strided tensor, and reading them 16 bytes at a time."""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl

from opwright.models.dtypes import Array
from opwright.ops.kernel import Context, Tensor, jit, require
from opwright.ops.kernel.broadcast import plan_expansion
from opwright.ops.kernel.native import address_of

VECTOR_BYTES = 16
_VECTOR_BYTES = tl.constexpr(VECTOR_BYTES)
# As many as onnxruntime's own CUDA kernels take.
_MOST_AXES = 8


class Axis(NamedTuple):
    size: int
    reciprocal: np.uint64
    """In units of 2**-64. A GPU has no instruction that divides integers."""
    stride: int


class Strided(NamedTuple):
    """A tensor that is read from `data` in runs, each of which is contiguous or one element."""

    data: Array
    element_count: int
    first: int
    run: Axis
    outer_rank: int
    outer: tuple[Axis, ...]
    """The axes between the run and the outermost one, innermost first."""
    outermost_stride: int


@jit
def is_aligned(data: Array) -> bool:
    return bool(address_of(data) % VECTOR_BYTES == 0)


@jit
def _axis_of(size: int, stride: int) -> Axis:
    return Axis(size, np.uint64(2**64 - 1) // np.uint64(size), stride)


@jit
def _axis(sizes: Array, strides: Array, index: int) -> Axis:
    return _axis_of(sizes[index], strides[index]) if index < sizes.size else _axis_of(1, 0)


@jit
def rows_of(data: Array, first: int, length: int, stride: int) -> Strided:
    """Contiguous runs of `length` elements, one every `stride`."""
    return Strided(data, data.size, first, _axis_of(length, 1), 0, (_axis_of(1, 0),), stride)


@jit
def expanded(ctx: Context, tensor: Tensor, shape: Array) -> Strided:
    plan = plan_expansion(ctx, tensor.shape, shape)
    sizes, strides = plan.sizes, plan.strides  # at least two axes, innermost first
    require(sizes.size <= _MOST_AXES, "on a GPU, a tensor cannot broadcast in {} runs", sizes.size)
    outer = (
        _axis(sizes, strides, 1),
        _axis(sizes, strides, 2),
        _axis(sizes, strides, 3),
        _axis(sizes, strides, 4),
        _axis(sizes, strides, 5),
        _axis(sizes, strides, 6),
    )
    run = _axis(sizes, strides, 0)
    return Strided(tensor.data, tensor.data.size, 0, run, sizes.size - 2, outer, strides[-1])


@jit
def has_vectors(source: Strided) -> bool:
    """Whether `load_vectors` can read it: no vector then spans more than two runs."""
    return is_aligned(source.data) and source.run.size * source.data.itemsize >= VECTOR_BYTES


@jit
def blocks_of(count: Any, size: Any) -> int:
    return int((count + size - 1) // size)


@triton.jit
def program():
    """In 64 bits, as is every offset that derives from it."""
    return tl.program_id(0).to(tl.int64)


@triton.jit
def rounded_down(number, STEP: tl.constexpr):
    """Triton moves whole vectors only where it can see that offsets and bounds are multiples."""
    return number // STEP * STEP


@triton.jit
def _divide(index, axis):
    estimate = tl.umulhi(index.to(tl.uint64), axis.reciprocal).to(tl.int64)
    rest = index - estimate * axis.size
    is_short = rest >= axis.size
    return estimate + is_short, tl.where(is_short, rest - axis.size, rest)


@triton.jit
def _run_start(source, run):
    start = run * 0 + source.first
    for axis in tl.static_range(len(source.outer)):
        if axis < source.outer_rank:
            run, position = _divide(run, source.outer[axis])
            start += position * source.outer[axis].stride
    return start + run * source.outermost_stride


@triton.jit
def offset_of(source, index):
    """Where the element at a flat index lies in `source.data`."""
    run, position = _divide(index, source.run)
    return _run_start(source, run) + position * source.run.stride


@triton.jit
def _low_bytes(count):
    """A word whose lowest `count` bytes are all ones."""
    ones = (tl.full(count.shape, 1, tl.uint64) << (8 * (count & 7)).to(tl.uint64)) - 1
    return tl.where(count >= 8, ~tl.zeros_like(ones), tl.where(count > 0, ones, 0))


@triton.jit
def _last_vector(data, size):
    """The two words of the vector that `size` bytes end inside, read without passing the end."""
    low, high = tl.zeros((), tl.uint64), tl.zeros((), tl.uint64)
    count = (size % _VECTOR_BYTES).to(tl.int32)
    if count != 0:
        start = data + size - count
        for index in tl.static_range(8):
            low |= tl.load(start + index, index < count, 0).to(tl.uint64) << 8 * index
            high |= tl.load(start + 8 + index, 8 + index < count, 0).to(tl.uint64) << 8 * index
    return low, high


@triton.jit
def _aligned_vector(data, size, last, vector, is_wanted):
    is_whole = vector < size // _VECTOR_BYTES
    pointers = data.to(tl.pointer_type(tl.uint64)) + 2 * vector[:, None] + tl.arange(0, 2)[None, :]
    low, high = tl.split(tl.load(pointers, (is_wanted & is_whole & (vector >= 0))[:, None]))
    return tl.where(is_whole, low, last[0]), tl.where(is_whole, high, last[1])


@triton.jit
def _vector_at(data, size, last, start, is_wanted):
    """The 16 bytes from any byte on, shifted out of the two aligned vectors that hold them."""
    shift, vector = (start & 15).to(tl.int32), start >> 4
    word0, word1 = _aligned_vector(data, size, last, vector, is_wanted)
    word2, word3 = _aligned_vector(data, size, last, vector + 1, is_wanted & (shift != 0))
    is_far, bits = shift >= 8, (8 * (shift & 7)).to(tl.uint64)
    first, second = tl.where(is_far, word1, word0), tl.where(is_far, word2, word1)
    third = tl.where(is_far, word3, word2)
    # In two steps, since a shift by 64 is undefined.
    return first >> bits | second << 1 << (63 - bits), second >> bits | third << 1 << (63 - bits)


@triton.jit
def load_vectors(source, index, is_inside, MAY_REPEAT: tl.constexpr):
    """The 16 bytes at each of some flat indices, as [indices, 2] words, at any alignment.

    Only a tensor of bytes may have runs that repeat one element.
    """
    WIDTH: tl.constexpr = source.data.dtype.element_ty.primitive_bitwidth // 8
    data, size = source.data.to(tl.pointer_type(tl.uint8)), source.element_count * WIDTH
    run, position = _divide(index, source.run)
    left = tl.minimum((source.run.size - position) * WIDTH, _VECTOR_BYTES).to(tl.int32)
    start, next_start = _run_start(source, run) * WIDTH, _run_start(source, run + 1) * WIDTH
    goes_on = is_inside & (left < _VECTOR_BYTES)
    if MAY_REPEAT and source.run.stride == 0:
        low = tl.load(data + start, is_inside).to(tl.uint64) * 0x0101_0101_0101_0101
        next_low = tl.load(data + next_start, goes_on).to(tl.uint64) * 0x0101_0101_0101_0101
        high, next_high = low, next_low
    else:
        last = _last_vector(data, size)
        low, high = _vector_at(data, size, last, start + position * WIDTH, is_inside)
        next_low, next_high = _vector_at(data, size, last, next_start - left, goes_on)
    is_low_ours, is_high_ours = _low_bytes(left), _low_bytes(left - 8)
    return tl.join(
        low & is_low_ours | next_low & ~is_low_ours, high & is_high_ours | next_high & ~is_high_ours
    )

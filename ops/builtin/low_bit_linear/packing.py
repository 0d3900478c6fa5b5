"""How MatMulNBits stores its weights, and how it rounds activations."""

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.shapes import require

BITS = (4, 8)
SMALLEST_BLOCK = 16
INT8_ACTIVATIONS = 4
"""The `accuracy_level` that allows them."""
# Activations are rounded block by block, but never more than this many with one scale.
LONGEST_SPAN = 256
LARGEST_CODE = np.float32(127)
# The inverse of anything smaller could overflow, so such a span is rounded to zeros.
SMALLEST_PEAK = np.float32(1e-36)
_LARGEST_SIZE = 1 << 28


def check_format(depth: int, columns: int, bits: int, block_size: int) -> None:
    """Shared with the kernel, like `check_sizes`."""
    require(bits == 4 or bits == 8, "bits must be 4 or 8, not {}", bits)
    is_block = SMALLEST_BLOCK <= block_size <= _LARGEST_SIZE and block_size & (block_size - 1) == 0
    require(is_block, "block_size must be a power of two from 16 on, not {}", block_size)
    is_matrix = 0 < depth <= _LARGEST_SIZE and 0 < columns <= _LARGEST_SIZE
    require(is_matrix, "depth and columns must be from 1 to 2**28, not {} and {}", depth, columns)


def check_sizes(
    columns: int, blocks: int, bits: int, block_size: int, sizes: tuple[int, int, int, int, int]
) -> None:
    """`sizes` count the weights, scales, both kinds of zero points and the bias; -1 is absent."""
    weights, scales, zero_points, float_zero_points, bias = sizes
    wanted = columns * blocks * (block_size * bits // 8)
    require(weights == wanted, "weights must have {} bytes, not {}", wanted, weights)
    require(scales == columns * blocks, "scales must have one value for each block")
    wanted = columns * ((blocks * bits + 7) // 8)
    require(zero_points < 0 or zero_points == wanted, "zero_points must have {} bytes", wanted)
    is_right = float_zero_points < 0 or (float_zero_points == scales and zero_points < 0)
    require(is_right, "float_zero_points must have one value for each block, and stand alone")
    require(bias < 0 or bias == columns, "bias must have one value for each column")


def unpack(packed: Array, bits: int, rows: int) -> Array:
    """The numbers in each row. A row starts on a byte, and the low bits of a byte come first."""
    shifted = packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray(shifted.reshape(rows, -1) & np.uint8(2**bits - 1))


def pack(codes: Array, bits: int) -> Array:
    """The inverse of `unpack`, along the last axis."""
    if bits == 8:
        return codes
    even = np.pad(codes, [*[(0, 0)] * (codes.ndim - 1), (0, codes.shape[-1] % 2)])
    return np.asarray(even[..., ::2] | even[..., 1::2] << 4)


def rounded(rows: Array, block_size: int) -> Array:
    """Rows of whole blocks, with each span on its own grid of 255 values."""
    spans = rows.reshape(-1, min(block_size, LONGEST_SPAN))
    peaks = np.abs(spans).max(-1, keepdims=True)
    inverses = np.where(peaks < SMALLEST_PEAK, 0, LARGEST_CODE / np.maximum(peaks, SMALLEST_PEAK))
    return np.asarray(np.rint(spans * inverses) * (peaks / LARGEST_CODE)).reshape(rows.shape)

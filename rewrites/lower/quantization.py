"""Helpers that the lowerings of quantized ops share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Builder, Decline, Value
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType


class Grid(NamedTuple):
    """The floats that integers stand for: `(integer - zero) * scale`."""

    scale: Value
    zero: Value | None = None


def grid_at(node: ir.Node, scale: int, zero: int | None = None) -> Grid:
    """From the inputs at these positions. The zero point usually follows the scale."""
    inputs = dict(enumerate(node.inputs))
    if (given := inputs.get(scale)) is None:
        raise Decline(f"it lacks the scale at input {scale}")
    return Grid(given, inputs.get(scale + 1 if zero is None else zero))


def is_single(g: Builder, parameter: Value) -> bool:
    """Whether one scale or zero point serves the whole tensor."""
    return g.shape(parameter) in ((), (1,))


def along_axis(g: Builder, parameter: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return g.Reshape(parameter, [-1, *[1] * (rank - 1 - axis % rank)])


def dequantized(g: Builder, x: Value, grid: Grid, axis: int | None = None) -> Value:
    """`axis` is that of the scales and zero points, if there may be several."""
    scale, zero, axis = _conformed(g, grid, axis)
    return g.DequantizeLinear(x, scale, zero, axis=axis)


def quantized(g: Builder, x: Value, grid: Grid, dtype: DType, axis: int | None = None) -> Value:
    scale, zero, axis = _conformed(g, Grid(grid.scale, grid.zero or g.const(0, dtype)), axis)
    return g.QuantizeLinear(x, scale, zero, axis=axis)


def _conformed(g: Builder, grid: Grid, axis: int | None) -> tuple[Value, Value | None, int | None]:
    """ONNX wants a scale and a zero point of one shape. onnxruntime's own ops take a mix."""
    scale, zero = grid
    if axis is None or all(is_single(g, each) for each in grid if each is not None):
        return g.scalar(scale), zero and g.scalar(zero), None
    if zero is not None and is_single(g, zero):
        zero = g.Expand(zero, g.size(scale, 0))
    elif zero is not None and is_single(g, scale):
        scale = g.Expand(scale, g.size(zero, 0))
    return scale, zero, axis


def as_float(g: Builder, value: Value) -> Value:
    """In float32. Few runtimes cast integers under 8 bits, so constant ones are stored in 8."""
    tensor = value.const_value
    if tensor is not None and tensor.dtype.is_integer() and tensor.dtype.bitwidth < 8:
        value = g.const(tensor.numpy().astype(np.int8))
    return g.cast(value, dtypes.FLOAT32)


def lazy_constant(
    g: Builder, dtype: ir.DataType, shape: tuple[int, ...], make: Callable[[], Array]
) -> Value:
    """Weights that are computed only while they are being saved."""
    tensor = ir.LazyTensor(
        lambda: ir.Tensor(np.ascontiguousarray(make()).reshape(shape), dtype),
        dtype,
        ir.Shape(shape),
    )
    return g.emit("", "Constant", [], [ir.AttrTensor("value", tensor)], 1)[0]


def storage_for(bits: int) -> ir.DataType:
    """The smallest unsigned type that DequantizeLinear takes at opset 21."""
    return ir.DataType.UINT8 if bits == 8 else ir.DataType.UINT4


def unpacker(packed: Value, bits: int, rows: int, columns: int) -> Callable[[], Array]:
    """Each row starts on a byte, and the low bits of a byte come first."""
    tensor = packed.const_value
    if tensor is None:
        raise Decline(f"{packed.name!r} is not a constant")
    if tensor.dtype != ir.DataType.UINT8 or tensor.size != rows * -(-columns * bits // 8):
        raise Decline(f"{packed.name!r} does not hold {rows} rows of {columns} {bits}-bit numbers")

    def unpack() -> Array:
        shifted = tensor.numpy().reshape(rows, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return np.asarray(shifted.reshape(rows, -1)[:, :columns] & np.uint8(2**bits - 1))

    return unpack

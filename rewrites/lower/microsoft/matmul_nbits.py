"""MatMulNBits, as a DequantizeLinear by blocks and a MatMul."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering
from opwright.rewrites.lower.reading import add_if_present, optional_inputs

_INT8_ACTIVATIONS = 4


@lowering("MatMulNBits")
def microsoft_matmul_nbits(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write MatMulNBits with DequantizeLinear and MatMul, keeping 4-bit weights in 4 bits."""
    x, packed, scales = operands(node, 3)
    zeros, groups, bias = optional_inputs(node, 3, 6)
    depth, width, bits, block = (given[name] for name in ("K", "N", "bits", "block_size"))
    if groups is not None:
        raise Decline("its input g_idx is not supported")
    if block <= 0:
        raise Decline(f"its block_size is {block}")
    blocks = -(-depth // block)
    has_float_zeros = zeros is not None and g.dtype(zeros) != dtypes.UINT8
    # onnxruntime turns a DequantizeLinear of [K, N] weights before a MatMul back into MatMulNBits
    # with 8-bit activations. That is right only for a node that asked for them.
    is_depth_first = given["accuracy_level"] == _INT8_ACTIVATIONS and not has_float_zeros

    def integers(columns: int, make: Callable[[], Array]) -> Value:
        """A constant of [N, columns], which is computed only while it is being saved."""
        dtype = ir.DataType.UINT8 if bits == 8 else ir.DataType.UINT4
        shape = (columns, width) if is_depth_first else (width, columns)

        def load() -> ir.TensorProtocol:
            array = make().T if is_depth_first else make()
            return ir.Tensor(np.ascontiguousarray(array), dtype)

        tensor = ir.LazyTensor(load, dtype, ir.Shape(shape))
        return g.emit("", "Constant", [], [ir.AttrTensor("value", tensor)], 1)[0]

    g.require_opset(21)
    codes = integers(blocks * block, _unpacker(packed, bits, width, blocks * block))
    scales = g.Reshape(scales, [width, blocks])
    if has_float_zeros:
        by_block = g.Reshape(g.DequantizeLinear(codes, np.float32(1)), [width, blocks, block])
        offsets, factors = (
            g.cast(g.Reshape(each, [width, blocks, 1]), dtypes.FLOAT32) for each in (zeros, scales)
        )
        exact = g.Reshape(g.Mul(g.Sub(by_block, offsets), factors), [width, -1])
        weights = g.cast(exact, g.dtype(x))
    else:
        middle = np.broadcast_to(np.uint8(1 << (bits - 1)), (width, blocks))
        points = _unpacker(zeros, bits, width, blocks) if zeros else lambda: middle
        weights = g.DequantizeLinear(
            codes,
            g.Transpose(scales) if is_depth_first else scales,
            integers(blocks, points),
            axis=0 if is_depth_first else 1,
            block_size=block,
        )
    if blocks * block > depth:
        x = g.Pad(x, [*[0] * (2 * g.rank(x) - 1), blocks * block - depth])
    product = g.MatMul(x, weights if is_depth_first else g.Transpose(weights, perm=[1, 0]))
    return add_if_present(g, product, bias)


def _unpacker(packed: Value, bits: int, rows: int, columns: int) -> Callable[[], Array]:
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

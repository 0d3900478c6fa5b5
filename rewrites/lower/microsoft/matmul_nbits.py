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
from opwright.rewrites.lower.quantization import lazy_constant, storage_for, unpacker
from opwright.rewrites.lower.reading import add_if_present, optional_inputs

_INT8_ACTIVATIONS = 4
# The first in which DequantizeLinear takes blocks and 4-bit types.
BLOCKED_OPSET = 21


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
    is_asked_for = given["accuracy_level"] == _INT8_ACTIVATIONS and g.target.runs_our_kernels
    is_depth_first = is_asked_for and not has_float_zeros

    def integers(columns: int, make: Callable[[], Array]) -> Value:
        """A constant of [N, columns], transposed if the weights are."""
        if is_depth_first:
            return lazy_constant(g, storage_for(bits), (columns, width), lambda: make().T)
        return lazy_constant(g, storage_for(bits), (width, columns), make)

    g.require_opset(BLOCKED_OPSET)
    codes = integers(blocks * block, unpacker(packed, bits, width, blocks * block))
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
        points = unpacker(zeros, bits, width, blocks) if zeros else lambda: middle
        weights = g.DequantizeLinear(
            codes,
            g.Transpose(scales) if is_depth_first else scales,
            integers(blocks, points),
            axis=0 if is_depth_first else 1,
            block_size=block,
        )
    if not is_depth_first:
        warn_of_expanded_weights(g)
    if given["accuracy_level"] == _INT8_ACTIVATIONS:
        g.warn(
            "it asks for 8-bit activations, which standard ONNX cannot say. onnxruntime restores "
            "them from opset 21 on, if it optimises the model; other runtimes compute in floats"
        )
    if blocks * block > depth:
        x = g.Pad(x, [*[0] * (2 * g.rank(x) - 1), blocks * block - depth])
    product = g.MatMul(x, weights if is_depth_first else g.Transpose(weights, perm=[1, 0]))
    return add_if_present(g, product, bias)


def warn_of_expanded_weights(g: Site) -> None:
    if g.target.runs_our_kernels:
        g.warn(
            "onnxruntime expands the standard form's weights to floats, which is slower or takes "
            "more memory; --target cpu keeps the node"
        )

"""MatMulBnb4, whose weights are 4-bit indices into a table of bitsandbytes' levels."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering
from opwright.rewrites.lower.microsoft.matmul_nbits import warn_of_expanded_weights

_FP4_MAGNITUDES = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = """-1 -0.6961928 -0.52507305 -0.39491749 -0.28444138 -0.18477343 -0.091050036 0
    0.0795803 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"""
# By the attribute quant_type.
_LEVELS = (np.concatenate([_FP4_MAGNITUDES, -_FP4_MAGNITUDES]), np.array(_NF4.split(), float))


@lowering("MatMulBnb4")
def microsoft_matmul_bnb4(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write MatMulBnb4 as a Gather of levels and a MatMul, keeping the weights packed."""
    x, packed, scales = operands(node, 3)
    depth, width, block = given["K"], given["N"], given["block_size"]
    if block < 2 or given["quant_type"] not in range(len(_LEVELS)):
        raise Decline("its block_size or quant_type is not supported")
    levels, every_byte = _LEVELS[given["quant_type"]], np.arange(256)
    pairs = np.stack([levels[every_byte >> 4], levels[every_byte & 15]], 1).astype(g.dtype(x))
    indices = g.cast(g.Reshape(packed, [-1]), dtypes.INT32)
    # Blocks run on from one row into the next, and the last may be short.
    blocks = -(-depth * width // block)
    if missing := blocks * block // 2 - -(-depth * width // 2):
        indices = g.Concat(indices, np.zeros(missing, np.int32), axis=0)
    by_block = g.Reshape(g.Gather(pairs, indices), [blocks, block])
    weights = g.Mul(by_block, g.Reshape(scales, [blocks, 1]))
    if blocks * block > depth * width:
        weights = g.Slice(g.Reshape(weights, [-1]), [0], [depth * width], [0])
    weights = g.Reshape(weights, [width, depth])
    warn_of_expanded_weights(g)
    return g.MatMul(x, g.Transpose(weights, perm=[1, 0]))

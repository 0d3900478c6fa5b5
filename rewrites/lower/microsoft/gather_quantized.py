"""GatherBlockQuantized, the embedding table of models whose other weights are MatMulNBits."""

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering
from opwright.rewrites.lower.reading import optional_inputs

_FOUR_BITS = (ir.DataType.INT4, ir.DataType.UINT4)


@lowering("GatherBlockQuantized")
def microsoft_gather_block_quantized(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Gather the packed rows of a quantised table, and unpack only those."""
    table, indices, scales = operands(node, 3)
    (zeros,) = optional_inputs(node, 3, 4)
    if g.rank(table) != 2:
        raise Decline("its table is not a matrix")
    rows, columns = g.dim(table, 0), g.dim(table, 1)
    is_bytes = table.dtype == ir.DataType.UINT8
    if not (isinstance(rows, int) and isinstance(columns, int)):
        raise Decline("the size of its table is unknown")
    if not is_bytes and table.dtype not in _FOUR_BITS:
        raise Decline(f"a table of {g.dtype(table)} is not supported")
    bits = given["bits"] if is_bytes else 4
    block_of_column = np.arange(columns * 8 // bits if is_bytes else columns) // given["block_size"]
    # A row that the table lacks is all zeros.
    is_inside = g.And(g.Greater(indices, -rows - 1), g.Less(indices, rows))
    indices = g.Where(is_inside, indices, 0)

    def numbers(packed: Value, positions: Array) -> Value:
        """Those at these positions of each chosen row. The low bits of a byte come first."""
        chosen = g.cast(
            g.Gather(packed if is_bytes else _as_bytes(g, packed), indices), dtypes.INT32
        )
        holders = g.Gather(chosen, positions * bits // 8, axis=-1)
        return g.Mod(g.Div(holders, (1 << positions * bits % 8).astype(np.int32)), 1 << bits)

    # Signed numbers are stored with 8 added, which cancels against the zero point.
    default = 0 if table.dtype == ir.DataType.UINT4 else 1 << (bits - 1)
    codes = numbers(table, np.arange(block_of_column.size))
    steps = g.Sub(codes, default if zeros is None else numbers(zeros, block_of_column))
    factors = g.Gather(g.Gather(scales, indices), block_of_column, axis=-1)
    values = g.Mul(g.cast(steps, g.dtype(scales)), factors)
    return g.Where(g.Unsqueeze(is_inside, [-1]), values, 0)


def _as_bytes(g: Site, packed: Value) -> Value:
    """Gather takes no 4-bit type. Each row starts on a byte."""
    if packed.const_value is None:
        raise Decline(f"{packed.name!r} is not a constant")
    offset = 8 if packed.dtype == ir.DataType.INT4 else 0
    codes = (packed.const_value.numpy().astype(np.int8) + offset).astype(np.uint8)
    codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return g.const(codes[:, ::2] | codes[:, 1::2] << 4)

"""The ops of dynamically quantized models, whose results are floats."""

import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import DOMAIN, Attributes, lowering
from opwright.rewrites.lower.quantization import Grid, dequantized, grid_at
from opwright.rewrites.lower.reading import add_if_present, optional_inputs, outputs_for
from opwright.rewrites.lower.standard.integer_products import matmul_of_16_bits_in_floats


def _scaled_product(
    g: Site, a: Value, a_grid: Grid, b: Value, b_grid: Grid, bias: Value | None
) -> Value:
    """In the form that onnxruntime's quantizer writes, and that its optimiser fuses."""
    sums = g.cast(g.MatMulInteger(a, b, a_grid.zero, b_grid.zero), dtypes.FLOAT32)
    scales = (g.cast(grid.scale, dtypes.FLOAT32) for grid in (a_grid, b_grid))
    return g.cast(add_if_present(g, g.Mul(sums, g.Mul(*scales)), bias), g.dtype(a_grid.scale))


@lowering("MatMulIntegerToFloat")
def microsoft_matmul_integer_to_float(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write MatMulIntegerToFloat as MatMulInteger, Cast and Mul."""
    (a, b), (bias,) = operands(node, 2), optional_inputs(node, 6, 7)
    return _scaled_product(g, a, grid_at(node, 2, 4), b, grid_at(node, 3, 5), bias)


@lowering("DynamicQuantizeMatMul")
def microsoft_dynamic_quantize_matmul(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write DynamicQuantizeMatMul as DynamicQuantizeLinear, MatMulInteger, Cast and Mul."""
    (x, b), (bias,) = operands(node, 2), optional_inputs(node, 4, 5)
    a, scale, zero = g.multi("DynamicQuantizeLinear", 3, x)
    return _scaled_product(g, a, Grid(scale, zero), b, grid_at(node, 2), bias)


@lowering("MatMulInteger16")
def microsoft_matmul_integer16(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write MatMulInteger16 as MatMul in 32-bit integers, or exactly in floats."""
    (a, b), dtype = operands(node, 2), g.dtype(node.outputs[0])
    product = g.MatMul(g.cast(a, dtype), g.cast(b, dtype))
    objection = g.target.objection(g.nodes[-1], g.facts)
    if objection is None or not objection.runs:
        return product
    return g.cast(matmul_of_16_bits_in_floats(g, a, b), dtype)


@lowering("QAttention")
def microsoft_quantized_attention(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QAttention as an integer product and MultiHeadAttention."""
    x, weights, bias = operands(node, 3)
    mask, _, _, past = optional_inputs(node, 5, 9)
    if mask is not None and g.rank(mask) == 2 and g.dim(mask, 1) == 1:
        mask = None  # the kernel ignores it
    if not isinstance(width := g.dim(weights, 1), int):
        raise Decline("the size of its weights is unknown")
    projected = _scaled_product(g, x, grid_at(node, 3, 6), weights, grid_at(node, 4, 7), bias)
    caches = [past and g.Gather(past, index) for index in (0, 1)]
    names = ("num_heads", "unidirectional", "scale", "mask_filter_value")
    has_cache = past is not None or len(node.outputs) > 1
    output, *present = g.emit(
        DOMAIN,
        "MultiHeadAttention",
        [*g.split(projected, [width // 3] * 3, 2, 3), None, mask, None, *caches],
        [node.attributes[name] for name in names if name in node.attributes],
        3 if has_cache else 1,
    )
    return outputs_for(node, output, g.stack(present, 0) if has_cache else None)


@lowering("QEmbedLayerNormalization")
def microsoft_quantized_embed_norm(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write QEmbedLayerNormalization as EmbedLayerNormalization of dequantized tables."""
    ids, segment_ids, *tables, mask = optional_inputs(node, 0, 18)[:8]
    floats = [
        table and dequantized(g, table, grid_at(node, 8 + index, 13 + index))
        for index, table in enumerate(tables)
    ]
    inputs, epsilon = [ids, segment_ids, *floats, mask], ir.AttrFloat32("epsilon", given["epsilon"])
    return g.emit(DOMAIN, "EmbedLayerNormalization", inputs, [epsilon], len(node.outputs))

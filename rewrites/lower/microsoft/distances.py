"""CDist, which converters of scikit-learn models write for neighbours and Gaussian processes."""

import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.rewrites.engine.rule import Replacement, Site
from opwright.rewrites.lower.microsoft.coverage import Attributes, lowering


@lowering("CDist")
def microsoft_cdist(g: Site, node: ir.Node, given: Attributes) -> Replacement:
    """Write CDist as sums of squares and one matrix product."""
    a, b = operands(node, 2)
    columns = g.Transpose(b, perm=[1, 0])
    own = g.Add(g.ReduceSum(g.Mul(a, a), [1]), g.ReduceSum(g.Mul(columns, columns), [0]))
    squares = g.Max(g.Sub(own, g.Mul(g.MatMul(a, columns), 2)), 0)
    return g.Sqrt(squares) if given["metric"] == "euclidean" else squares

"""Casts that cancel."""

import numpy as np
import onnx_ir as ir

from opwright.graph.matching import operands
from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.models.graphs import element_type, op_name
from opwright.rewrites.engine.rule import Replacement, Site, Stage, rule


@rule(Stage.RECOGNIZE, "Cast")
def cast_round_trip(g: Site, node: ir.Node) -> Replacement:
    """Let subgraphs read a value itself, in place of its cast to a wider type and back.

    onnxruntime drops the second Cast without telling the subgraphs, and then fails to run them.
    """
    readers = (use.node for value in node.outputs for use in value.uses())
    # An Identity, which is also how a function returns, may pass the value on to a subgraph.
    if all(reader.graph is node.graph and reader.op_type != "Identity" for reader in readers):
        return None
    (wide,) = operands(node, 1)
    if (first := wide.producer()) is None or op_name(first) != "Cast":
        return None
    (source,) = operands(first, 1)
    own, through = element_type(source), element_type(wide)
    if own is None or through is None or node.outputs[0].dtype != source.dtype:
        return None
    return source if _holds_every_value(through, own) else None


def _holds_every_value(wide: DType, narrow: DType) -> bool:
    if dtypes.STRING in (wide, narrow) or wide.isbuiltin != 1:
        return False
    # NumPy calls the cast from int64 to float64 safe, though it rounds.
    return np.can_cast(narrow, wide) and (narrow == dtypes.BOOL or wide.itemsize > narrow.itemsize)

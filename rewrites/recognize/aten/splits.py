"""aten::tensor_split and its kin."""

import numpy as np

from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.ops.graph.builder import Decline, Value
from opwright.ops.tensor_split.definition import TENSOR_SPLIT
from opwright.rewrites.recognize.aten.table import aten
from opwright.rewrites.rule import Replacement, Site

MOST_PIECES = 65536


def _tensor_split(x: Array, cuts: Array, dim: Array | None = None) -> list[Array]:
    return np.array_split(x, cuts.tolist(), 0 if dim is None else dim.item())


@aten("tensor_split", _tensor_split)
def tensor_split(g: Site, x: Value, cuts: Value, dim: Value | None = None) -> Replacement:
    if g.rank(cuts) == 0:
        count = g.known(cuts)
    elif isinstance(length := g.dim(cuts, 0), int):
        count = length + 1
    else:
        raise Decline("the number of indices varies")
    if not 0 < count <= MOST_PIECES:
        raise Decline(f"the number of pieces must be from 1 to {MOST_PIECES}, not {count}")
    axis = 0 if dim is None else g.known(dim)
    pieces = g.call(TENSOR_SPLIT, x, g.cast(cuts, dtypes.INT64), axis=axis, num_outputs=count)
    return g.SequenceConstruct(*pieces)

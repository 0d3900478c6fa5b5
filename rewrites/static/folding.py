"""Computing, once, what depends only on fixed sizes."""

import math

import numpy as np
import onnx_ir as ir

from opwright.graph.constants import is_constant
from opwright.graph.facts import LARGEST_CONSTANT, Facts, is_tensor
from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.errors import RunError
from opwright.models.graphs import RANDOM_OPS, element_type, subgraphs, to_array
from opwright.models.interpreter import run_on_onnxruntime
from opwright.rewrites.engine.editing import RULE_KEY
from opwright.rewrites.engine.rule import ANY_OP, Replacement, Site, Stage, rule
from opwright.rewrites.lower.standard.identities import static_shape

# A runtime chooses its integer kernels by the QDQ nodes around the weights.
_NEVER_FOLDED = RANDOM_OPS | {"Constant", "DequantizeLinear", "QuantizeLinear"}
# These are slow enough to be worth a large result in the file.
_RESIZING = ("Resize", "Upsample")
_LARGEST_TABLE = 1 << 24


@rule(Stage.FOLD, ANY_OP)
def fold_static(g: Site, node: ir.Node) -> Replacement:
    """Replace shape arithmetic, or the Resize of a constant table, with its result."""
    if not _is_foldable(node):
        return None
    if node.op_type in ("Shape", "Size"):
        return static_shape(g, node)
    if len(node.outputs) == 1 and (known := g.constant(node.outputs[0])) is not None:
        return g.const(known)
    if not all(is_constant(value, g.facts) for value in node.inputs):
        return None
    most = _most_elements(node)
    if any((_size(value) or 0) > most for value in node.outputs):
        return None
    results = _evaluate(node, g.facts)
    if results is None or any(each is not None and each.size > most for each in results):
        return None
    return [None if each is None else g.const(each) for each in results]


def _is_foldable(node: ir.Node) -> bool:
    if node.domain or node.op_type in _NEVER_FOLDED or subgraphs(node) or _widens_weights(node):
        return False
    return all(is_tensor(value) for value in (*node.inputs, *node.outputs) if value and value.name)


def _widens_weights(node: ir.Node) -> bool:
    """Weights that are stored in few bits stay so."""
    if node.op_type != "Cast" or not node.inputs or (stored := node.inputs[0]) is None:
        return False
    tensor = stored.const_value
    is_matrix = tensor is not None and sum(size > 1 for size in tensor.shape.numpy()) > 1
    narrow, wide = element_type(stored), element_type(node.outputs[0])
    if not is_matrix or narrow is None or wide is None or narrow == dtypes.BOOL:
        return False
    return dtypes.is_float(wide) and narrow.itemsize < wide.itemsize


def _size(value: ir.Value) -> int | None:
    shape = value.shape
    return math.prod(shape.numpy()) if shape is not None and shape.is_static() else None


def _most_elements(node: ir.Node) -> int:
    """A large result may take the place of the folded tables that only this node reads."""
    if node.op_type in _RESIZING:
        return _LARGEST_TABLE
    freed = 0
    for value in filter(None, dict.fromkeys(node.inputs)):
        producer = value.producer()
        is_folded = producer and producer.metadata_props.get(RULE_KEY) == fold_static.name
        if is_folded and value.consumers() == (node,) and not value.is_graph_output():
            freed += _size(value) or 0
    return max(LARGEST_CONSTANT, freed)


def _evaluate(last: ir.Node, facts: Facts) -> list[Array | None] | None:
    """Run the node on onnxruntime, after those before it whose results were too large to keep."""
    known: dict[ir.Value | None, Array | None] = {None: None}
    pending = [last]
    while pending:
        node = pending[-1]
        if (waiting := next((each for each in node.inputs if each not in known), None)) is None:
            results = _run(pending.pop(), [known[each] for each in node.inputs], facts)
            if results is None:
                return None
            known.update(zip(node.outputs, results, strict=True))
        elif waiting.const_value is not None:
            known[waiting] = to_array(waiting.const_value)
        else:
            producer, size = waiting.producer(), _size(waiting)
            if not producer or not _is_foldable(producer) or size is None or size > _LARGEST_TABLE:
                return None
            pending.append(producer)
    return [known[value] for value in last.outputs]


def _run(node: ir.Node, inputs: list[Array | None], facts: Facts) -> list[Array | None] | None:
    try:
        results = run_on_onnxruntime(node, inputs, {"": facts.opset})
    except RunError:  # it may be in a branch that is never taken
        return None
    # A mask that overflows in a Cast to float16 is left for keep-mask-in-float32 to find.
    is_half = node.op_type in ("Cast", "CastLike") and results[0].dtype == dtypes.FLOAT16
    return None if is_half and np.isinf(results[0]).any() else results

"""A copy of a model with noise in the last bits of its arithmetic.

The noise is a hash of each value and of one more input. So, as with real rounding, equal values
move alike, and no random op is needed: onnxruntime lacks those at some opsets.
"""

import itertools
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opwright.graph.facts import infer_everything, is_tensor
from opwright.models import dtypes
from opwright.models.dtypes import Array, DType
from opwright.models.graphs import all_nodes, element_type, nested_graphs, subgraphs
from opwright.verification.difference import TOLERANCES, Tolerance

_KEY = "noise#key"
_TINY = 1e-30
# Another order of a long sum moves its last three bits. 16-bit sums are taken in float32.
_WIDE_ULPS, _HALF_ULPS = 8, 0.5

_MOVING = frozenset(
    """Abs ArgMax ArgMin CastLike Ceil Clip Compress Concat ConcatFromSequence Constant
    ConstantOfShape DepthToSpace Dropout Equal Expand Flatten Floor Gather GatherElements
    GatherND Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual MaskedFill Max
    MaxPool Min Neg NonZero OneHot Pad Range ReduceMax ReduceMin Relu Reshape Round
    ScatterElements ScatterND SequenceAt Shape Sign Size Slice SpaceToDepth Split
    SplitToSequence Squeeze TensorSplit Tile TopK Transpose Trilu Unsqueeze Where""".split()
)
# Every runtime rounds these alike, but 16-bit chains of them may or may not be kept in float32.
_CORRECTLY_ROUNDED = frozenset(("Add", "Cast", "Div", "Mul", "Sub"))
# Their inputs hold masks, whose ties and huge values must stay as they are.
_READING_MASKS = frozenset(("Exp", "LogSoftmax", "MaskedSoftmax", "Softmax"))
# Where one of these gives exactly 1, another approximation of it may not.
_SATURATING = frozenset(("Erf", "Sigmoid", "Tanh"))
# These hide a sum of 1 and nearly -1, so far below zero their error follows x and not the result.
_GELUS = frozenset(("BiasGelu", "FastGelu", "Gelu"))
_END_OF_GELUS_TAIL = -6.0
# onnxruntime's Sigmoid is off by a last bit of 1 however small the result: it is 0 from about -16.
_SIGMOID_SPAN = 2 * float(np.finfo(np.float32).eps)


def draw(number: int) -> dict[str, Array]:
    """The further input that a noisy model takes. Each number gives other noise."""
    # Times a logarithm, this leaves some seven bits after the point.
    return {_KEY: np.array(np.random.default_rng(number).uniform(500, 1000), np.float32)}


def with_noise(model: ir.Model, tolerance: Tolerance) -> ir.Model:
    """Noise goes into each value that depends on how it is computed."""
    noisy = model.clone()
    facts = infer_everything(noisy)
    values = {
        value: dtype
        for graph in nested_graphs(noisy.graph)
        for node in graph
        for value in _inexact_values(node, tolerance)
        if value.name and is_tensor(value) and value.const_value is None
        if (dtype := element_type(value)) is not None and dtype in TOLERANCES
    }
    scales = [(node, at) for node in all_nodes(noisy) for at in _scales_of_integer_kernel(node)]
    facts.restore()
    writer = _NoiseWriter(noisy.graph)
    for node, position in scales:
        writer.disturb_scale(node, position, _WIDE_ULPS * float(np.finfo(np.float32).eps))
    for value, dtype in values.items():
        computed = tolerance.computed_as(dtype)
        ulps = _HALF_ULPS if computed.itemsize == 2 else _WIDE_ULPS
        writer.disturb(value, dtype, ulps * float(ml_dtypes.finfo(computed).eps))
    writer.finish()
    return noisy


def _inexact_values(node: ir.Node, tolerance: Tolerance) -> list[ir.Value]:
    if node.op_type in _MOVING or subgraphs(node):
        return []
    if node.op_type in _CORRECTLY_ROUNDED:
        if tolerance.runtime_rms:
            return list(node.outputs)
        return [value for value in node.outputs if value.dtype and value.dtype.bitwidth == 16]
    # The error of a sum is that of its terms, however small the sum itself turns out.
    terms = [] if node.op_type in _READING_MASKS else filter(None, node.inputs[:1])
    return [*terms, *node.outputs]


def _scales_of_integer_kernel(node: ir.Node) -> list[int]:
    """Such a kernel rounds floats that the graph never shows. Noise in its scales moves them."""
    if not node.op_type.startswith(("QLinear", "QGemm")):
        return []
    # QLinearSoftmax truncates the inverse of its result's scale, so noise there would be large.
    inputs = node.inputs[:2] if node.op_type == "QLinearSoftmax" else node.inputs
    return [at for at, each in enumerate(inputs) if element_type(each) == dtypes.FLOAT32]


class _NoiseWriter:
    def __init__(self, graph: ir.Graph) -> None:
        self._graph, self._numbers = graph, itertools.count()
        self._key = ir.val(_KEY, ir.DataType.FLOAT, [])
        self._constants: dict[tuple[float, ir.DataType], ir.Node] = {}
        self._nodes: list[ir.Node] = []
        graph.inputs.append(self._key)

    def disturb_scale(self, node: ir.Node, position: int, amplitude: float) -> None:
        """With noise of its own, which would cancel in a scale that input and result share."""
        copy = self._node("Identity", *filter(None, [node.inputs[position]]))
        node.prepend(copy)
        node.replace_input_with(position, copy.outputs[0])
        self.disturb(copy.outputs[0], dtypes.FLOAT32, amplitude, salt=1 + position / 7)

    def disturb(self, value: ir.Value, dtype: DType, amplitude: float, salt: float = 1) -> None:
        """Let the value's readers see it times a number within `amplitude` of 1."""
        graph, producer, readers = value.graph, value.producer(), tuple(value.uses())
        assert graph is not None
        emit, self._nodes = self._emit, []
        wide = ir.DataType.DOUBLE if dtype == dtypes.FLOAT64 else ir.DataType.FLOAT
        x = self._cast(value, ir.DataType.from_numpy(dtype), wide)
        hashed = self._hash(self._cast(x, wide, ir.DataType.FLOAT), salt)
        change = emit("Mul", hashed, self._constant(2 * amplitude))
        if producer is None or producer.op_type not in _SATURATING:
            # Whole numbers are counts, masks and fill values, which every runtime gets exactly.
            is_fractional = emit("Less", emit("Floor", x), x)
            change = emit("Mul", change, emit("Cast", is_fractional, to=int(ir.DataType.FLOAT)))
        factor = emit("Add", self._cast(change, ir.DataType.FLOAT, wide), self._constant(1, wide))
        moved = emit("Mul", x, factor)
        if producer and producer.op_type in _GELUS and dtype == dtypes.FLOAT32:
            below = emit("Min", *filter(None, producer.inputs[:1]), self._constant(0))
            term = emit("Mul", emit("Max", below, self._constant(_END_OF_GELUS_TAIL)), change)
            moved = emit("Add", moved, emit("Mul", term, self._constant(0.5)))
        elif producer and producer.op_type == "Sigmoid" and dtype == dtypes.FLOAT32:
            offset = emit("Mul", hashed, self._constant(_SIGMOID_SPAN))
            moved = emit("Abs", emit("Add", moved, offset))
        moved = self._cast(moved, wide, ir.DataType.from_numpy(dtype))
        if producer is None:
            graph.insert_before(graph[0], self._nodes)
        else:
            graph.insert_after(producer, self._nodes)
            for position, output in enumerate(graph.outputs):
                if output is value:
                    graph.outputs[position] = moved
        for reader, position in readers:
            reader.replace_input_with(position, moved)

    def finish(self) -> None:
        if self._constants:
            self._graph.insert_before(self._graph[0], self._constants.values())

    def _hash(self, x: ir.Value, salt: float) -> ir.Value:
        """Evenly spread from -1/2 to 1/2, and finite for zeros and infinities too."""
        emit, tiny = self._emit, self._constant(_TINY)
        x = x if salt == 1 else emit("Mul", x, self._constant(salt))
        inverse = emit("Add", emit("Reciprocal", emit("Add", emit("Abs", x), tiny)), tiny)
        phase = emit("Mul", emit("Log", inverse), self._key)
        return emit("Sub", emit("Sub", phase, emit("Floor", phase)), self._constant(0.5))

    def _cast(self, value: ir.Value, source: ir.DataType, target: ir.DataType) -> ir.Value:
        return value if source == target else self._emit("Cast", value, to=int(target))

    def _constant(self, number: float, kind: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        if (number, kind) not in self._constants:
            self._constants[number, kind] = self._node("Constant", value=ir.tensor(number, kind))
        return self._constants[number, kind].outputs[0]

    def _emit(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        self._nodes.append(self._node(op, *inputs, **attributes))
        return self._nodes[-1].outputs[0]

    def _node(self, op: str, *inputs: ir.Value, **attributes: Any) -> ir.Node:
        result = ir.Value(name=f"noise#{next(self._numbers)}")
        return ir.node(op, inputs, attributes, outputs=[result], name=result.name)

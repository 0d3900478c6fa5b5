"""Measuring how far a model's results move when the last bits of its arithmetic change."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from opwright.graph.facts import infer_everything, is_tensor
from opwright.models import dtypes
from opwright.models.dtypes import Data, DType
from opwright.models.errors import RunError
from opwright.models.graphs import all_nodes, element_type, nested_graphs, subgraphs
from opwright.models.runners import Runner
from opwright.verification.difference import TOLERANCES, Errors, Tolerance, measure, tensors_in
from opwright.verification.randomness import repeatable
from opwright.verification.running import Engine

# The error of a right rewrite is one more draw like the measured ones, so it may well be larger.
_MARGIN = 2
_DRAWS = 6
# On a small input, a rounding to an integer flips in only a few draws.
_DRAWS_WITH_JUMPS = 32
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
_JUMPING = ("Quantiz", "MatMulNBits", "QAttention", "Round", "Floor", "Ceil", "ArgM", "TopK")


class Sensitivity:
    """A model with noise in its last bits, to hold other errors against."""

    def __init__(self, model: ir.Model, engine: Engine, tolerance: Tolerance) -> None:
        self._model, self._engine, self._tolerance = model, engine, tolerance
        has_jumps = any(part in node.op_type for node in all_nodes(model) for part in _JUMPING)
        self._draws = _DRAWS_WITH_JUMPS if has_jumps else _DRAWS
        self.relative_movement = 0.0
        """The most that any result was measured to move, as a relative RMS."""

    @functools.cached_property
    def _noisy(self) -> Runner:
        """The model's own random numbers repeat, and the noise does not."""
        seeds = itertools.count(1)
        return repeatable(
            self._model,
            lambda model: self._engine.open_as_it_is(with_noise(model, self._tolerance, seeds)),
        )

    def unexplained(
        self, errors: Mapping[int, Errors], expected: Sequence[Data], feeds: Mapping[str, Data]
    ) -> list[int]:
        """Of the outputs whose `errors` are given, those which do not move as far by themselves."""
        movements = dict.fromkeys(errors, Errors())
        left = list(errors)
        is_hopeless = not all(np.isfinite(each.largest) for each in errors.values())
        for _ in range(0 if is_hopeless else self._draws):
            try:
                moved = self._noisy(feeds) if left else []
            except RunError:
                break
            for position in left:
                movement = measure(moved[position], expected[position], self._tolerance)
                if np.isfinite(movement.largest):
                    movements[position] = movements[position].joined(movement)
                    self.relative_movement = max(self.relative_movement, movement.relative_rms)
            left = [
                position
                for position in left
                if not self._covers(movements[position], errors[position], expected[position])
            ]
        return left

    def _covers(self, movement: Errors, error: Errors, expected: Data) -> bool:
        allowed = min(self._tolerance.of(tensor.dtype) for tensor in tensors_in(expected))
        pairs = (
            (error.relative_rms, movement.relative_rms),
            (error.largest_scaled, movement.largest_scaled),
            (error.rms_scaled, movement.rms_scaled),
        )
        return all(found <= max(allowed, _MARGIN * moved) for found, moved in pairs)


def with_noise(model: ir.Model, tolerance: Tolerance, seeds: Iterator[int]) -> ir.Model:
    """A copy in which each value that depends on how it is computed moves anew on every run."""
    noisy = model.clone()
    facts = infer_everything(noisy)
    values = {
        value: dtype
        for graph in nested_graphs(noisy.graph)
        for node in graph
        for value in _inexact_values(node)
        if is_tensor(value) and value.const_value is None
        if (dtype := element_type(value)) is not None and dtype in TOLERANCES
    }
    scales = [(node, at) for node in all_nodes(noisy) for at in _scales_of_integer_kernel(node)]
    facts.restore()
    for node, position in scales:
        amplitude = _WIDE_ULPS * float(np.finfo(np.float32).eps)
        _add_noise(_own_copy(node, position, next(seeds)), dtypes.FLOAT32, amplitude, next(seeds))
    for value, dtype in values.items():
        computed = tolerance.computed_as(dtype)
        ulps = _HALF_ULPS if computed.itemsize == 2 else _WIDE_ULPS
        amplitude = ulps * float(ml_dtypes.finfo(computed).eps)
        _add_noise(value, dtype, amplitude, next(seeds))
    return noisy


def _inexact_values(node: ir.Node) -> list[ir.Value]:
    if node.op_type in _MOVING or subgraphs(node):
        return []
    if node.op_type in _CORRECTLY_ROUNDED:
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


def _own_copy(node: ir.Node, position: int, number: int) -> ir.Value:
    """Noise would cancel in a scale that an input shares with the result."""
    copy = ir.Value(name=f"noise#{number}")
    node.prepend(ir.node("Identity", [node.inputs[position]], outputs=[copy], name=copy.name))
    node.replace_input_with(position, copy)
    return copy


def _add_noise(value: ir.Value, dtype: DType, amplitude: float, seed: int) -> None:
    graph, producer, readers = value.graph, value.producer(), tuple(value.uses())
    assert graph is not None
    nodes: list[ir.Node] = []

    def emit(op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        result = ir.Value(name=f"noise#{seed}#{len(nodes)}")
        nodes.append(ir.node(op, inputs, attributes, outputs=[result], name=result.name))
        return result

    wide = int(ir.DataType.DOUBLE if dtype == dtypes.FLOAT64 else ir.DataType.FLOAT)
    x = emit("Cast", value, to=wide)
    change = emit("RandomUniformLike", x, low=-amplitude, high=amplitude, seed=float(seed))
    if producer is None or producer.op_type not in _SATURATING:
        # Whole numbers are counts, masks and fill values, which every runtime gets exactly.
        change = emit("Mul", change, emit("Cast", emit("Less", emit("Floor", x), x), to=wide))
    one = emit("Constant", value=ir.tensor(1.0, ir.DataType(wide)))
    moved = emit("Cast", emit("Mul", x, emit("Add", change, one)), to=dtypes.ONNX_CODES[dtype])
    if producer is None:
        graph.insert_before(graph[0], nodes)
    else:
        graph.insert_after(producer, nodes)
        for position, output in enumerate(graph.outputs):
            if output is value:
                graph.outputs[position] = moved
    for reader, position in readers:
        reader.replace_input_with(position, moved)

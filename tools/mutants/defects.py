"""The kinds of defect. Each edits a model in one place and says where, or finds no place."""

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np
import onnx_ir as ir

from opwright.models import dtypes
from opwright.models.dtypes import Array
from opwright.models.graphs import describe, element_type

Random: TypeAlias = np.random.Generator
Defect: TypeAlias = Callable[[ir.Graph, Random], str | None]
_Item = TypeVar("_Item")

_POSITION_TABLE_ROWS = (512, 1024, 1500, 8192)
_SMALLEST_VOCABULARY = 20_000
_WRONG_OPS = {"Add": "Sub", "Div": "Mul", "Erf": "Tanh", "Relu": "Softplus", "Sigmoid": "Softsign"}


def _pick(random: Random, items: Sequence[_Item]) -> _Item | None:
    return items[int(random.integers(len(items)))] if items else None


def _constants(graph: ir.Graph, wanted: Callable[[ir.TensorProtocol], bool]) -> list[ir.Value]:
    values = [*graph.initializers.values()]
    values += [node.outputs[0] for node in graph if node.op_type == "Constant"]
    tensors = map(ir.convenience.get_const_tensor, values)
    return [
        v for v, each in zip(values, tensors, strict=True) if v.uses() and each and wanted(each)
    ]


def _is_float(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype.is_floating_point()


def _is_matrix(tensor: ir.TensorProtocol) -> bool:
    return len(tensor.shape) >= 2 and tensor.size >= 4096


def _change(value: ir.Value | None, change: Callable[[Array], object]) -> str | None:
    """`change` edits a copy of the constant in place."""
    if value is None or (tensor := ir.convenience.get_const_tensor(value)) is None:
        return None
    array = tensor.numpy().copy()
    change(array)
    if node := value.producer():
        node.attributes.clear()
        node.attributes.add(ir.AttrTensor("value", ir.tensor(array)))
    else:
        value.const_value = ir.tensor(array, name=value.name)
    return repr(value.name)


def _scaling(factor: float) -> Callable[[Array], object]:
    return lambda array: np.multiply(array, factor, out=array, casting="unsafe")


def _float_nodes(graph: ir.Graph, *ops: str) -> list[ir.Node]:
    """Those on activations, rather than on shapes."""
    return [
        node
        for node in graph
        if node.op_type in ops and element_type(node.outputs[0]) in dtypes.FLOATS
        if len(node.outputs[0].shape or ()) >= 2
    ]


def _insert_after(value: ir.Value, nodes: Sequence[ir.Node], readers: Sequence[ir.Node]) -> None:
    graph, producer = value.graph, value.producer()
    assert graph is not None
    if producer:
        graph.insert_after(producer, nodes)
    else:
        graph.insert_before(graph[0], nodes)
    for reader in readers:
        for position in (place for place, each in enumerate(reader.inputs) if each is value):
            reader.replace_input_with(position, nodes[-1].outputs[0])


def _node(op: str, *inputs: ir.Node | ir.Value, **attributes: object) -> ir.Node:
    values = [each.outputs[0] if isinstance(each, ir.Node) else each for each in inputs]
    node = ir.node(op, values, attributes)  # type: ignore[arg-type]
    node.name = node.outputs[0].name = f"planted_{id(node)}"
    return node


def _number(number: float, like: ir.Value) -> ir.Node:
    return _node("Constant", value=ir.tensor(np.array(number, element_type(like))))


def scaled_weights(graph: ir.Graph, random: Random) -> str | None:
    weights = _constants(graph, lambda tensor: _is_float(tensor) and _is_matrix(tensor))
    return _change(_pick(random, weights), _scaling(random.choice([1.03, 1.1, 0.8])))


def zeroed_weights(graph: ir.Graph, random: Random) -> str | None:
    def zero_a_stripe(array: Array) -> None:
        array.reshape(len(array), -1)[:, :: random.choice([8, 64])] = 0

    return _change(_pick(random, _constants(graph, _is_matrix)), zero_a_stripe)


def reordered_vector(graph: ir.Graph, random: Random) -> str | None:
    """A bias, a gain or a list of scales."""
    vectors = _constants(graph, lambda each: _is_float(each) and each.shape == (each.size,) != (1,))
    return _change(_pick(random, vectors), lambda array: np.copyto(array, np.roll(array, 1)))


def wrong_constant(graph: ir.Graph, random: Random) -> str | None:
    scalars = _constants(graph, lambda tensor: _is_float(tensor) and tensor.size == 1)
    return _change(_pick(random, scalars), _scaling(random.choice([1.05, 0.9, 2])))


def wrong_op(graph: ir.Graph, random: Random) -> str | None:
    if node := _pick(random, _float_nodes(graph, *_WRONG_OPS)):
        place, node.op_type = describe(node), _WRONG_OPS[node.op_type]
        return place
    return None


def swapped_inputs(graph: ir.Graph, random: Random) -> str | None:
    if node := _pick(random, _float_nodes(graph, "Sub", "Div", "Where", "Concat")):
        *_, first, second = node.inputs if len(node.inputs) > 1 else (None, None)
        node.replace_input_with(len(node.inputs) - 2, second)
        node.replace_input_with(len(node.inputs) - 1, first)
    return describe(node) if node else None


def dropped_branch(graph: ir.Graph, random: Random) -> str | None:
    """One side of a residual connection."""
    sums = [
        node
        for node in _float_nodes(graph, "Add")
        if len({str(each and each.shape) for each in node.inputs}) == 1
    ]
    if node := _pick(random, sums):
        kept = _pick(random, node.inputs)
        node.op_type = "Max"
        for position in (0, 1):
            node.replace_input_with(position, kept)
    return describe(node) if node else None


def wrong_branch_of_if(graph: ir.Graph, random: Random) -> str | None:
    """An activation is off by a tenth, but only for a batch of one, or only if it is long."""
    if (node := _pick(random, _float_nodes(graph, "Add", "Mul", "Relu"))) is None:
        return None
    value, readers = node.outputs[0], node.outputs[0].consumers()
    axis, test, bound = ((0, "Less", 2), (1, "Greater", 100))[random.integers(2)]
    numbers = [_node("Constant", value=ir.tensor(np.array(each))) for each in (axis, bound)]
    size = _node("Gather", shape := _node("Shape", value), numbers[0])
    condition, factor = _node(test, size, numbers[1]), _number(1.1, value)
    branches = {}
    for name, last in (("then", _node("Mul", value, factor)), ("else", _node("Identity", value))):
        last.outputs[0].type = value.type
        branches[f"{name}_branch"] = ir.Graph([], last.outputs, nodes=[last], name=name)
    choice = _node("If", condition, **branches)
    _insert_after(value, [*numbers, shape, size, condition, factor, choice], readers)
    return f"after {describe(node)}, where axis {axis} is {test.lower()} than {bound}"


def ignored_mask(graph: ir.Graph, random: Random) -> str | None:
    """In one layer."""
    if not any("mask" in (value.name or "") for value in graph.inputs):
        return None
    scores = (node.inputs[0] for node in graph if node.op_type == "Softmax")
    sums = [node for each in scores if each and (node := each.producer()) and node.op_type == "Add"]
    if node := _pick(random, sums):
        node.op_type = "Identity"
        node.resize_inputs(1)
    return describe(node) if node else None


def misread_cache(graph: ir.Graph, random: Random) -> str | None:
    """One layer's past keys and values change places."""
    if node := _pick(random, [node for node in graph if node.op_type == "GroupQueryAttention"]):
        keys, values = node.inputs[3:5]
        node.replace_input_with(3, values)
        node.replace_input_with(4, keys)
        return describe(node)
    parts = [node for value in graph.inputs if value.name == "past" for node in value.consumers()]
    parts = [node for node in parts if node.op_type == "Gather"]
    if (layer := _pick(random, range(0, len(parts) - 1, 2))) is None:
        return None
    first, second = parts[layer : layer + 2]
    graph.remove(second)
    graph.insert_after(first, second)
    readers = [tuple(each.outputs[0].uses()) for each in (first, second)]
    for uses, source in zip(readers, (second, first), strict=True):
        for reader, position in uses:
            reader.replace_input_with(position, source.outputs[0])
    return describe(first)


def wrong_late_positions(graph: ir.Graph, random: Random) -> str | None:
    def is_position_table(tensor: ir.TensorProtocol) -> bool:
        return len(tensor.shape) == 2 and tensor.shape[0] in _POSITION_TABLE_ROWS

    def repeat_a_row(array: Array) -> None:
        first = random.choice([64, 256, len(array) - 12])
        array[first:] = array[first - 1]

    return _change(_pick(random, _constants(graph, is_position_table)), repeat_a_row)


def wrong_token(graph: ir.Graph, random: Random) -> str | None:
    """One row of the vocabulary: a special token, or a frequent word."""

    def is_vocabulary(tensor: ir.TensorProtocol) -> bool:
        return len(tensor.shape) == 2 and tensor.shape.numpy()[0] >= _SMALLEST_VOCABULARY

    row = random.choice([101, 102, 1996])  # in BERT's vocabulary: [CLS], [SEP] and "the"
    table = _pick(random, _constants(graph, is_vocabulary))
    place = _change(table, lambda array: np.copyto(array[row], array[row + 5]))
    return place and f"row {row} of {place}"


DEFECTS: tuple[Defect, ...] = (
    *(scaled_weights, wrong_constant, swapped_inputs, ignored_mask, misread_cache),
    *(wrong_late_positions, dropped_branch, wrong_branch_of_if, zeroed_weights),
    *(reordered_vector, wrong_op, wrong_token),
)

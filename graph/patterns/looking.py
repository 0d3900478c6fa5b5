"""Looking through nodes that do not matter to a match, such as casts and reshapes."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import onnx_ir as ir

from opwright.graph.builder import Value
from opwright.graph.facts import constant_of, shape_of
from opwright.models import dtypes
from opwright.models.graphs import element_type, op_name

# The nodes to look through: the name of an op, or a test such as those below.
Transparent: TypeAlias = str | Callable[[ir.Node], bool]
CASTS = ("Cast", "CastLike")


def is_copy(node: ir.Node) -> bool:
    """An Identity, or a cast to the dtype that its input already has."""
    if node.op_type in CASTS:
        dtype = element_type(node.inputs[0])
        return dtype is not None and dtype == element_type(node.outputs[0])
    return node.op_type == "Identity"


def is_no_op(node: ir.Node) -> bool:
    """A copy, a Dropout outside training, or a Reshape or an Expand to the same shape."""
    if node.op_type == "Dropout":
        training = node.inputs[2] if len(node.inputs) > 2 else None
        return training is None or bool(constant_of(training) == 0)
    if node.op_type in ("Reshape", "Expand") and (source := node.inputs[0]):
        shape = shape_of(node.outputs[0])
        return None not in (shape or (None,)) and shape == shape_of(source)
    return is_copy(node)


def is_float_cast(node: ir.Node) -> bool:
    """A cast from one float type to another. It may round, or overflow."""
    types = (
        map(element_type, (node.inputs[0], node.outputs[0])) if node.op_type in CASTS else [None]
    )
    return all(dtype is not None and dtypes.is_float(dtype) for dtype in types)


def is_widening(node: ir.Node) -> bool:
    """A cast to a wider float type, which keeps every value."""
    before, after = element_type(node.inputs[0]), element_type(node.outputs[0])
    return (
        is_float_cast(node)
        and before is not None
        and after is not None
        and (before.itemsize < after.itemsize)
    )


def steps_back(value: Value, *kinds: Transparent) -> Iterator[tuple[ir.Node, Value]]:
    """Each node of these kinds on the way back from `value`, with its first input."""
    while (node := value.producer()) is not None and value is node.outputs[0]:
        source = node.inputs[0] if node.inputs else None
        if source is None or not any(_is_of_kind(node, kind) for kind in kinds):
            return
        yield node, source
        value = source


def look_through(value: Value, *kinds: Transparent) -> Value:
    """What `value` was before any nodes of these kinds."""
    return [value, *(source for _, source in steps_back(value, *kinds))][-1]


def _is_of_kind(node: ir.Node, kind: Transparent) -> bool:
    return op_name(node) == kind if isinstance(kind, str) else not node.domain and kind(node)

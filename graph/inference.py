"""onnx-shape-inference, held to what is certain.

The library guesses in a few places, such as that a slice of a dynamic axis is in range. Rules fold
branches and count pieces by these shapes, so a guess would change results.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import onnx_shape_inference as inference

from opwright.ops.shapes import END, Dim, Shape

_INDEX_TYPES = (ir.DataType.INT64, ir.DataType.INT32)


class InferenceContext(inference.ShapeInferenceContext):  # type: ignore[misc]
    def set_symbolic_value(self, value: ir.Value, data: list[int | ir.SymbolicDim]) -> None:
        # The library would go on with integer arithmetic after a cast to float or bool.
        if value.dtype in _INDEX_TYPES and value.shape is not None and len(value.shape) <= 1:
            super().set_symbolic_value(value, data)


def shape_of(value: ir.Value) -> Shape:
    if value.shape is None or isinstance(value.type, ir.SequenceType):
        return None
    return tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape)


def constant_integers(node: ir.Node, position: int, name: str, default: Any = ()) -> Any:
    """A list of integers given as an input or as an attribute. None if it varies."""
    if name in node.attributes:
        return list(node.attributes[name].value)
    if position >= len(node.inputs) or (value := node.inputs[position]) is None:
        return default
    return None if value.const_value is None else value.const_value.numpy().ravel().tolist()


def _slice(node: ir.Node, shape: Shape) -> list[Shape] | None:
    starts, ends = constant_integers(node, 1, "starts"), constant_integers(node, 2, "ends")
    bounds = starts or ends
    axes = constant_integers(node, 3, "axes", bounds and range(len(bounds)))
    if shape is None or axes is None:
        return [shape and (None,) * len(shape)]
    steps = constant_integers(node, 4, "steps", [1] * len(axes))
    dims = list(shape)
    for index, axis in enumerate(axes):
        start, end, step = (each and each[index] for each in (starts, ends, steps))
        dims[axis] = _sliced(shape[axis], start, end, step)
    return [tuple(dims)]


def _sliced(dim: Dim, start: int | None, end: int | None, step: int | None) -> Dim:
    if start is None or end is None or step is None:
        return None
    if not isinstance(dim, int):
        return dim if (start, end, step) == (0, END, 1) else None
    # Going backwards, ONNX clamps the start to the first element, and runtimes differ on the end.
    if step < 0 and (start < -dim or end >= 2**31 - 1):
        return None
    return len(range(dim)[start:end:step])


def _split(node: ir.Node, shape: Shape) -> list[Shape] | None:
    if shape is None or constant_integers(node, 1, "split") is not None:
        return None
    dims = list(shape)
    dims[node.attributes.get_int("axis", 0)] = None
    return [tuple(dims)] * len(node.outputs)


def _squeeze(node: ir.Node, shape: Shape) -> list[Shape] | None:
    axes = constant_integers(node, 1, "axes")
    is_static = all(isinstance(dim, int) for dim in shape or ())
    return None if axes or (axes == () and is_static) else [None]


def _expand(node: ir.Node, shape: Shape) -> list[Shape] | None:
    if shape is None:
        return [None]
    if node.outputs[0].shape is None and (target := node.inputs[1]) is not None:
        (length,) = shape_of(target) or (None,)
        if isinstance(length, int):
            return [(None,) * max(length, len(shape))]
    return None


def _reshape(node: ir.Node, shape: Shape) -> list[Shape] | None:
    # The library forgets the dtype too when the rank varies.
    return [None] if node.outputs[0].type is None else None


def _tile(node: ir.Node, shape: Shape) -> list[Shape] | None:
    return [shape and (None,) * len(shape)] if node.outputs[0].shape is None else None


def _unique(node: ir.Node, shape: Shape) -> list[Shape] | None:
    return [shape and (None,) * len(shape)] if "axis" in node.attributes else None


def _sizes_unknown(node: ir.Node, shape: Shape) -> list[Shape] | None:
    return [None if value.shape is None else (None,) * len(value.shape) for value in node.outputs]


def _resize(node: ir.Node, shape: Shape) -> list[Shape] | None:
    policy = node.attributes.get_string("keep_aspect_ratio_policy", "stretch")
    return None if policy == "stretch" else _sizes_unknown(node, shape)


def _pool(node: ir.Node, shape: Shape) -> list[Shape] | None:
    """With `ceil_mode`, whether the last window counts depends on the size."""
    if not node.attributes.get_int("ceil_mode") or (result := shape_of(node.outputs[0])) is None:
        return None
    windows = [dim if isinstance(dim, int) else None for dim in result[2:]]
    return [(*result[:2], *windows)] * len(node.outputs)


# Given a node and its first input's shape: its outputs' shapes, or None to keep the library's.
CORRECTIONS: dict[str, Callable[[ir.Node, Shape], list[Shape] | None]] = {
    "AveragePool": _pool,
    "CausalConvWithState": _sizes_unknown,
    "Expand": _expand,
    "LpPool": _pool,
    "MaxPool": _pool,
    "MelWeightMatrix": _sizes_unknown,
    "Resize": _resize,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Unique": _unique,
}

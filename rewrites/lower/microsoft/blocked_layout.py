"""The `com.microsoft.nchwc` ops, which onnxruntime saves at its highest level of optimisation.

Their tensors claim to be [N, C, H, W], but hold [N, C / block, H, W, block]. Each op is written
between a conversion from that layout and one back to it, and conversions that meet cancel.
"""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from opwright.graph.builder import Decline, Value
from opwright.graph.matching import operands
from opwright.models.errors import RunError
from opwright.models.graphs import attribute_values
from opwright.models.interpreter import run_on_onnxruntime
from opwright.rewrites.engine.rule import Replacement, Rule, Site, Stage, rule
from opwright.rewrites.lower.microsoft.coverage import DOMAIN
from opwright.rewrites.lower.microsoft.layout import to_channels_first, to_channels_last
from opwright.rewrites.lower.quantization import lazy_constant
from opwright.rewrites.lower.reading import optional_inputs, settings

_BLOCKED = "com.microsoft.nchwc"
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool")
# On the last of the three nodes that convert to the blocked layout.
_MARK = "opwright.ends_blocking"


@functools.cache
def _block_size() -> int:
    """The file does not say it. This CPU's is what its kernel pads a few channels to."""
    node = ir.Node(_BLOCKED, "ReorderInput", [ir.val("x")], outputs=[ir.val("y")])
    try:
        (y,) = run_on_onnxruntime(node, [np.zeros((1, 4, 1, 1), np.float32)], {"": 17, _BLOCKED: 1})
    except RunError as error:
        raise Decline("onnxruntime has no blocked layout on this CPU") from error
    return int(y.shape[1])


def _lowering(*op_types: str) -> Callable[[Callable[[Site, ir.Node], Replacement]], Rule]:
    return rule(Stage.LOWER, *(f"{_BLOCKED}::{op_type}" for op_type in op_types))


def _blocked(g: Site, x: Value) -> Value:
    sizes = g.Concat([0, -1, _block_size()], g.size(x, 2), g.size(x, 3), axis=0)
    y = g.Reshape(g.Transpose(g.Reshape(x, sizes), perm=[0, 1, 3, 4, 2]), _sizes(g, x))
    g.nodes[-1].meta[_MARK] = True
    return y


def _plain(g: Site, x: Value) -> Value:
    if (node := x.producer()) is not None and node.meta.get(_MARK):
        steps = [node]
        while len(steps) < 3 and (source := operands(steps[-1], 1)[0].producer()) is not None:
            steps.append(source)
        if [step.op_type for step in steps] == ["Reshape", "Transpose", "Reshape"]:
            return operands(steps[-1], 1)[0]
    sizes = g.Concat([0, -1], g.size(x, 2), g.size(x, 3), [_block_size()], axis=0)
    return g.Reshape(g.Transpose(g.Reshape(x, sizes), perm=[0, 1, 4, 2, 3]), _sizes(g, x))


def _sizes(g: Site, image: Value) -> Value:
    return g.Concat([0], *(g.size(image, axis) for axis in (1, 2, 3)), axis=0)


@_lowering("ReorderInput")
def blocked_input(g: Site, node: ir.Node) -> Replacement:
    """Write the entry to onnxruntime's blocked layout with Pad, Reshape and Transpose."""
    x = to_channels_first(g, operands(node, 1)[0], settings(node, channels_last=0)["channels_last"])
    if not isinstance(channels := g.dim(x, 1), int):
        raise Decline("its number of channels is unknown")
    missing = -channels % _block_size()
    return _blocked(g, g.Pad(x, [0, 0, 0, 0, 0, missing, 0, 0]) if missing else x)


@_lowering("ReorderOutput")
def blocked_output(g: Site, node: ir.Node) -> Replacement:
    """Write the exit from onnxruntime's blocked layout with Reshape, Transpose and Slice."""
    x, given = _plain(g, operands(node, 1)[0]), settings(node, channels=0, channels_last=0)
    if g.dim(x, 1) != given["channels"]:
        x = g.Slice(x, [0], [given["channels"]], [1])
    g.warn(
        f"its layout depends on the CPU that saved the file, and was read with this one's blocks "
        f"of {_block_size()} channels. If that was another kind, the result is wrong, as the "
        "original's is here"
    )
    return to_channels_last(g, x, given["channels_last"])


@_lowering("Conv")
def blocked_conv(g: Site, node: ir.Node) -> Replacement:
    """Write a convolution in onnxruntime's blocked layout as FusedConv."""
    (x, weights), (bias, residual) = operands(node, 2), optional_inputs(node, 2, 4)
    if (tensor := weights.const_value) is None or len(tensor.shape) != 4:
        raise Decline("its weights are not a constant of rank 4")
    block, shape = _block_size(), tuple(tensor.shape.numpy())
    filters, depth, window = shape[0], shape[1], shape[2] * shape[3]
    # Depthwise filters, and those for a few input channels, are blocked along their outputs only.
    inner = block if depth >= block else 1
    if filters % block or depth % inner:
        raise Decline(f"it was saved on a CPU whose blocks are not of {block} channels")
    stored = (filters // block, depth // inner, window, inner, block)
    kernels = lazy_constant(
        g, tensor.dtype, shape, lambda: tensor.numpy().reshape(stored).transpose(0, 4, 1, 3, 2)
    )
    is_blocked = depth * node.attributes.get_int("group", 1) >= block
    inputs = [_plain(g, x) if is_blocked else x, kernels, bias, residual and _plain(g, residual)]
    return _blocked(g, g.emit(DOMAIN, "FusedConv", inputs, list(node.attributes.values()), 1)[0])


@_lowering(*_POOLS)
def blocked_pool(g: Site, node: ir.Node) -> Replacement:
    """Write a pool in onnxruntime's blocked layout as its standard namesake."""
    x, given = _plain(g, operands(node, 1)[0]), attribute_values(node)
    if given.get("ceil_mode") and given.get("count_include_pad"):
        raise Decline("its kernel counts the overhang of ceil_mode as padding")
    return _blocked(g, g.multi(node.op_type, 1, x, **given)[0])


@_lowering("Upsample")
def blocked_upsample(g: Site, node: ir.Node) -> Replacement:
    """Write Upsample in onnxruntime's blocked layout as Resize."""
    given = settings(node, scales=(), mode="nearest", coordinate_transformation_mode="asymmetric")
    scales = np.array(given.pop("scales"), np.float32)
    g.require_opset(13)
    x = _plain(g, operands(node, 1)[0])
    return _blocked(g, g.Resize(x, None, scales, nearest_mode="floor", **given))

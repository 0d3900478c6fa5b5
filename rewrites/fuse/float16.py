"""Where onnxruntime's CPU provider keeps a float16 value in float32.

It has no float16 arithmetic, so it computes a chain of such nodes in float32 and rounds only at
the end. A value inside the chain may be far beyond float16's range, as a mask often is. Handing
it to one of our ops as float16 would make it infinite.
"""

import functools

import onnx_ir as ir

from opwright.graph.builder import Builder, Value
from opwright.graph.constants import is_constant
from opwright.graph.matching import made_by, operands
from opwright.models import dtypes
from opwright.models.graphs import element_type
from opwright.models.providers import CPU_PROVIDER
from opwright.rewrites.targets.onnxruntime_cpu import registered_kernels

# These have float16 kernels, but one that stands alone inside a chain runs in float32 too.
_MOVING = ("Expand", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def is_unrounded(g: Builder, value: Value) -> bool:
    """Whether arithmetic that reads this float16 value gets it in float32."""
    if element_type(value) != dtypes.FLOAT16 or is_constant(value, g.facts):
        return False
    value = _without_copies(value)
    if mover := made_by(value, *_MOVING):
        return _is_computed(_without_copies(operands(mover, 1)[0]))
    return _is_computed(value) or _narrowed_from(value) is not None


def as_float32(g: Builder, value: Value) -> Value:
    """`value` as arithmetic would get it."""
    if not is_unrounded(g, value):
        return g.cast(value, dtypes.FLOAT32)
    value = _without_copies(value)
    if mover := made_by(value, *_MOVING):
        inputs = [as_float32(g, operands(mover, 1)[0]), *mover.inputs[1:]]
        return g.emit("", mover.op_type, inputs, list(mover.attributes.values()), 1)[0]
    # onnxruntime cancels a Cast against one that it added itself, but not against the model's.
    return g.cast(_narrowed_from(value) or value, dtypes.FLOAT32)


def _without_copies(value: Value) -> Value:
    while node := made_by(value, "Identity", "Cast", "CastLike"):
        (source,) = operands(node, 1)
        if element_type(source) != dtypes.FLOAT16:
            break
        value = source
    return value


def _narrowed_from(value: Value) -> Value | None:
    source = cast.inputs[0] if (cast := made_by(value, "Cast", "CastLike")) else None
    return source if element_type(source) == dtypes.FLOAT32 else None


def _is_computed(value: Value) -> bool:
    node: ir.Node | None = value.producer()
    return node is not None and not node.domain and _runs_in_float32(node.op_type)


@functools.cache
def _runs_in_float32(op_type: str) -> bool:
    kernels = registered_kernels(CPU_PROVIDER, "", op_type)
    offered = {name for kernel in kernels for names in kernel.types.values() for name in names}
    return "float32" in offered and "float16" not in offered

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
from opwright.graph.patterns import CASTS, is_copy, look_through
from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.models.graphs import element_type
from opwright.models.providers import CPU_PROVIDER
from opwright.rewrites.targets.onnxruntime_cpu import registered_kernels

# These have float16 kernels, but onnxruntime runs one in float32 if its neighbours run in float32.
MOVING = ("Expand", "Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# Marks a Cast that only gives a fused op's result the model's dtype. The original did not round.
_NARROWED_KEY = "opwright.narrowed"


def is_unrounded(g: Builder, value: Value) -> bool:
    """Whether arithmetic that reads this float16 value gets it in float32."""
    if element_type(value) != dtypes.FLOAT16 or is_constant(value, g.facts):
        return False
    value = look_through(value, is_copy)
    if mover := made_by(value, *MOVING):
        return _is_computed(look_through(operands(mover, 1)[0], is_copy))
    return _is_computed(value) or _narrowed_from(value) is not None


def as_float32(g: Builder, value: Value) -> Value:
    """`value` in float32, without any rounding to float16 that onnxruntime would have skipped."""
    if not is_unrounded(g, value):
        return g.cast(value, dtypes.FLOAT32)
    value = look_through(value, is_copy)
    if mover := made_by(value, *MOVING):
        inputs = [as_float32(g, operands(mover, 1)[0]), *mover.inputs[1:]]
        return g.emit("", mover.op_type, inputs, list(mover.attributes.values()), 1)[0]
    # Skip the model's Cast to float16: onnxruntime drops it before its own Cast back, but not ours.
    return g.cast(_narrowed_from(value) or value, dtypes.FLOAT32)


def is_narrowing(node: ir.Node) -> bool:
    """A cast from float32 to float16."""
    result = node.outputs[0]
    return element_type(result) == dtypes.FLOAT16 and _narrowed_from(result) is not None


def narrowed(g: Builder, result: Value, dtype: DType) -> Value:
    """A fused op's float32 result in the model's own dtype."""
    value = g.cast(result, dtype)
    if value is not result and (cast := value.producer()):
        cast.metadata_props[_NARROWED_KEY] = "1"
    return value


def before_narrowing(value: Value) -> Value | None:
    """The float32 result, if `narrowed` made this value."""
    cast = made_by(look_through(value, is_copy), "Cast")
    is_ours = cast is not None and _NARROWED_KEY in cast.metadata_props
    return _narrowed_from(cast.outputs[0]) if cast and is_ours else None


def undoes_narrowing(node: ir.Node) -> bool:
    """A cast to float32 of what `narrowed` made."""
    is_widening = node.op_type in CASTS and element_type(node.outputs[0]) == dtypes.FLOAT32
    return is_widening and before_narrowing(operands(node, 1)[0]) is not None


def _narrowed_from(value: Value) -> Value | None:
    source = cast.inputs[0] if (cast := made_by(value, *CASTS)) else None
    return source if element_type(source) == dtypes.FLOAT32 else None


def _is_computed(value: Value) -> bool:
    node: ir.Node | None = value.producer()
    return node is not None and not node.domain and _runs_in_float32(node.op_type)


@functools.cache
def _runs_in_float32(op_type: str) -> bool:
    kernels = registered_kernels(CPU_PROVIDER, "", op_type)
    offered = {name for kernel in kernels for names in kernel.types.values() for name in names}
    return "float32" in offered and "float16" not in offered

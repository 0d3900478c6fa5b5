"""Running a node in another type, between casts."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir
from onnx.defs import OpSchema

from opwright.graph import removal, schemas
from opwright.graph.builder import Decline, Value
from opwright.graph.facts import is_tensor
from opwright.graph.matching import made_by, operands
from opwright.models import dtypes
from opwright.models.dtypes import DType
from opwright.models.graphs import element_type, subgraphs, to_array, to_tensor
from opwright.rewrites.engine.rule import ANY_OP, Order, Replacement, Site, Stage, rule
from opwright.rewrites.lower.standard.casts import converted

# The dtype that each of a schema's type variables has, or is to have.
Binding: TypeAlias = Mapping[str, DType]

_HALVES = (dtypes.BFLOAT16, dtypes.FLOAT16)
_NARROWER = {
    dtypes.FLOAT64: dtypes.FLOAT32,
    dtypes.INT64: dtypes.INT32,
    dtypes.UINT64: dtypes.UINT32,
}
_CARRIERS = (dtypes.INT32, dtypes.UINT32, dtypes.INT64, dtypes.FLOAT32, dtypes.FLOAT64)

# These would compute something else in another type.
_TYPE_BOUND = frozenset(
    "BitCast CastLike Constant DequantizePacked Pack QLinearConv QLinearMatMul Unpack".split()
)
# These only copy values or test them for equality, so any type that keeps them distinct will do.
_MOVING = frozenset(
    """CenterCropPad Compress Concat ConstantOfShape DepthToSpace Equal Expand EyeLike Flatten
    Gather GatherElements GatherND Identity NonZero OneHot Pad Reshape ReverseSequence Shape Size
    Slice SpaceToDepth Split Squeeze TensorScatter Tile Transpose Trilu Unsqueeze Where""".split()
)
_SCATTERING = frozenset(["Scatter", "ScatterElements", "ScatterND"])
# These compare magnitudes, so the type must represent each value exactly.
_ORDERING = frozenset(
    """ArgMax ArgMin Clip Greater GreaterOrEqual Less LessOrEqual Max MaxPool Min ReduceMax
    ReduceMin Relu Sign TopK Unique""".split()
)
# In a wider integer type, these give the same low bits.
_WRAPPING = frozenset(
    """Abs Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CumProd CumSum Div Einsum MatMul Mod Mul
    Neg PRelu Range ReduceL1 ReduceProd ReduceSum ReduceSumSquare Sub""".split()
)
_TYPE_ATTRIBUTES = ("dtype", "output_dtype")


@rule(Stage.LOWER, ANY_OP, order=Order.FIRST)
def widen_floats(g: Site, node: ir.Node) -> Replacement:
    """Compute a bfloat16 or float16 node in float32, and round its results as the model does."""
    schema, binding = _binding(g, node)
    halves = _halves_as_float32(binding)
    # QuantizeLinear divides in the type of its scale, and rounds that quotient again.
    if schema is None or not halves or node.op_type == "QuantizeLinear":
        return None
    return _first_legal(g, node, schema, binding, [halves])


def in_float32(g: Site, node: ir.Node) -> Replacement:
    """A 16-bit node in float32, whether or not the target runs that. None for any other node."""
    schema, binding = _binding(g, node)
    halves = _halves_as_float32(binding)
    return _retyped(g, node, schema, binding, halves) if schema and halves else None


def _halves_as_float32(binding: Binding) -> Binding:
    return {name: dtypes.FLOAT32 for name, dtype in binding.items() if dtype in _HALVES}


@rule(Stage.LOWER, ANY_OP)
def widen_integers(g: Site, node: ir.Node) -> Replacement:
    """Run an integer or bool node in a wider type, where that gives the same values."""
    schema, binding = _binding(g, node)
    if schema is None or node.op_type in ("DequantizeLinear", "QuantizeLinear"):
        return None
    choices = [[dtype, *_carriers(g, node, schema, name, dtype)] for name, dtype in binding.items()]
    plans = [dict(zip(binding, each, strict=True)) for each in itertools.product(*choices)]
    return _first_legal(g, node, schema, binding, plans[1:])


@rule(Stage.LOWER, ANY_OP, order=Order.LAST)
def narrow_types(g: Site, node: ir.Node) -> Replacement:
    """With --allow-narrowing, compute a float64 or 64-bit integer node in 32 bits."""
    schema, binding = _binding(g, node)
    wide = {name: _NARROWER[dtype] for name, dtype in binding.items() if dtype in _NARROWER}
    if schema is None or not wide:
        return None
    plans = [*({name: dtype} for name, dtype in wide.items()), wide]
    results = _first_legal(g, node, schema, binding, plans)
    if results is not None and not g.target.allows_narrowing:
        raise Decline(
            "it would run in 32 bits, which may change results; --allow-narrowing does so"
        )
    return results


def _binding(g: Site, node: ir.Node) -> tuple[OpSchema | None, Binding]:
    schema = None if node.domain else schemas.find(node.op_type, g.opset)
    if schema is None or node.op_type in _TYPE_BOUND or subgraphs(node):
        return None, {}
    typed = list(schemas.typed_values(schema, node))
    if not all(is_tensor(value) for _, value in typed):
        return None, {}
    variables = {each.type_param_str for each in schema.type_constraints}
    binding = {name: g.dtype(value) for name, value in typed if name in variables}
    # A type that only the outputs have is chosen by an attribute, which most ops do not have.
    read = schemas.input_type_names(schema, len(node.inputs))
    is_chosen = any(name in node.attributes for name in (*_TYPE_ATTRIBUTES, "value"))
    return schema, {name: dtype for name, dtype in binding.items() if name in read or is_chosen}


def _carriers(
    g: Site, node: ir.Node, schema: OpSchema, variable: str, dtype: DType
) -> Iterator[DType]:
    if dtype in _HALVES:
        yield dtypes.FLOAT32
    if dtype.kind not in "biu":
        return
    reduction = node.attributes.get_string("reduction", "none")
    is_moved = node.op_type in _MOVING or (node.op_type in _SCATTERING and reduction == "none")
    is_only_read = all(each.type_str != variable for each in schema.outputs)
    for carrier in _CARRIERS:
        if carrier == dtype or not _holds(g, carrier, dtype):
            continue
        is_integer = carrier.kind in "iu"
        if (
            is_moved
            or node.op_type in _ORDERING
            or (is_integer and is_only_read)
            or (is_integer and node.op_type in _WRAPPING and dtype != dtypes.BOOL)
        ):
            yield carrier
    if dtype == dtypes.UINT64 and is_moved and not is_only_read:
        yield dtypes.INT64  # the casts there and back keep every bit


def _holds(g: Site, carrier: DType, dtype: DType) -> bool:
    if carrier.kind == "f":
        actual = dtypes.FLOAT16 if g.target.computes_in_float16 else carrier
        return bool(8 * dtype.itemsize <= np.finfo(actual).nmant)
    return bool(np.can_cast(dtype, carrier))


def _first_legal(
    g: Site, node: ir.Node, schema: OpSchema, binding: Binding, plans: Sequence[Binding]
) -> list[Value | None] | None:
    """Try each choice of types in turn, and keep the first that the target can run."""
    for plan in plans:
        results = _retyped(g, node, schema, binding, plan)
        needed = (each for each in g.nodes if any(v.uses() or v in results for v in each.outputs))
        objections = (g.target.objection(each, g.facts) for each in needed)
        if all(each is None or each.runs or each.only_rule for each in objections):
            return results
        removal.discard(g.nodes)
        g.nodes.clear()
    return None


def _retyped(
    g: Site, node: ir.Node, schema: OpSchema, binding: Binding, plan: Binding
) -> list[Value | None]:
    names = schemas.input_type_names(schema, len(node.inputs))
    inputs = [
        _converted(g, node, value, plan[name]) if value is not None and name in plan else value
        for name, value in zip(names, node.inputs, strict=True)
    ]
    chosen = plan.get(schema.outputs[0].type_str)
    attributes = [_with_type(each, chosen) for each in node.attributes.values()]
    outputs = g.emit("", node.op_type, inputs, attributes, len(node.outputs))
    results: list[Value | None] = []
    for old, new in zip(node.outputs, outputs, strict=True):
        if not old.name:
            new.name = ""  # an output that is not asked for
        dtype = element_type(old) if old.name else None
        if old.name and dtype is None:
            raise Decline(f"the dtype of {old.name!r} is unknown")
        may_wrap = node.op_type not in _MOVING | _ORDERING
        results.append(
            None if dtype is None else converted(g, _clamped(g, node, new, dtype), dtype, may_wrap)
        )
    return results


def _converted(g: Site, node: ir.Node, value: Value, dtype: DType) -> Value:
    if g.dtype(value).itemsize <= dtype.itemsize:
        return converted(g, value, dtype)
    if (cast := made_by(value, "Cast")) is not None and element_type(cast.inputs[0]) == dtype:
        return cast.inputs[0] or value
    if (known := g.constant(value)) is not None and dtype.kind in "iu":
        clipped = known.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        # To Slice, any large bound means the end.
        if node.op_type != "Slice" and (clipped != known).any():
            raise Decline(f"{value.name!r} does not fit in {dtype}")
        return g.const(clipped, dtype)
    return g.cast(value, dtype)


def _with_type(attribute: ir.Attr, dtype: DType | None) -> ir.Attr:
    if dtype is not None and attribute.name in _TYPE_ATTRIBUTES and attribute.value:
        return ir.AttrInt64(attribute.name, int(ir.DataType.from_numpy(dtype)))
    if dtype is not None and attribute.type == ir.AttributeType.TENSOR:
        return ir.AttrTensor(attribute.name, to_tensor(to_array(attribute.value).astype(dtype)))
    return attribute


def _clamped(g: Site, node: ir.Node, result: Value, dtype: DType) -> Value:
    """An empty ReduceMax or ReduceMin gives its type's limit, so clamp to the narrow type's."""
    if node.op_type not in ("ReduceMax", "ReduceMin") or dtype.kind not in "biu":
        return result
    shape = g.shape(operands(node, 1)[0])
    if shape is not None and all(isinstance(size, int) and size for size in shape):
        return result
    if g.dtype(result).itemsize < dtype.itemsize:
        return result
    low, high = (0, 1) if dtype == dtypes.BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return g.Max(result, low) if node.op_type == "ReduceMax" else g.Min(result, high)

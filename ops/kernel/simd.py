"""Explicit SIMD at the machine's width, from one source, on LLVM's vector types.

A vector may be several registers wide. Arithmetic, comparison and bitwise operators work on
vectors, with a number on either side standing for a vector of that number.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from opwright.ops.kernel.native import WORD, emit_c_call, intrinsic
from opwright.ops.machine.abi import FENCE
from opwright.ops.machine.machines import tuned_for

VECTOR_BYTES = tuned_for().vector_bytes
VECTOR_REGISTERS = tuned_for().vector_registers

_BIT, _INT16, _INT32 = ir.IntType(1), ir.IntType(16), ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector({element}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _half_kind(element: Any) -> str | None:
    return next(iter(element.fields)) if isinstance(element, types.Record) else None


def _vector_of(array: Any, lanes: Any) -> Vector:
    element = types.float32 if _half_kind(array.dtype) else array.dtype
    return Vector(element, lanes.literal_value)


def type_suffix(vector_type: Any) -> str:
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    blank = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(blank, scalar, _INT32(0))
    return builder.shuffle_vector(first, blank, ir.VectorType(_INT32, lanes)(None))


def emit_shuffle(builder: Any, first: Any, second: Any, lanes: range) -> Any:
    """These lanes of the two vectors laid end to end."""
    order = ir.VectorType(_INT32, len(lanes))([_INT32(lane) for lane in lanes])
    return builder.shuffle_vector(first, second, order)


def emit_as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Vector) -> Any:
    if isinstance(kind, Vector):
        return value
    return emit_splat(builder, context.cast(builder, value, kind, vector.element), vector.lanes)


def emit_lanewise(builder: Any, name: str, *vectors: Any) -> Any:
    """Call the LLVM intrinsic `name` on vectors of one type."""
    return emit_c_call(
        builder, f"llvm.{name}.{type_suffix(vectors[0].type)}", vectors[0].type, vectors
    )


class Memory:
    """Emits access to `lanes` elements of a flat array, or to only the first `count` of them."""

    def __init__(
        self, context: Any, builder: Any, kind: Any, array: Any, index: Any, lanes: int, count: Any
    ) -> None:
        self._builder, self._lanes, self._element = builder, lanes, kind.dtype
        stored = _INT16 if _half_kind(kind.dtype) else context.get_data_type(kind.dtype)
        self._type = ir.VectorType(stored, lanes)
        fields = context.make_array(kind)(context, builder, array)
        self._pointer = builder.bitcast(builder.gep(fields.data, [index]), self._type.as_pointer())
        self._active = None if count is None else emit_first_lanes(builder, count, lanes)
        if numba.config.BOUNDSCHECK:
            touched = WORD(lanes) if count is None else _emit_clamp(builder, count, lanes)
            with builder.if_then(builder.icmp_signed(">", touched, WORD(0))):
                for position in (index, builder.add(index, builder.sub(touched, WORD(1)))):
                    cgutils.do_boundscheck(context, builder, position, fields.nitems)

    def load(self) -> Any:
        builder = self._builder
        if self._active is None:
            stored = builder.load(self._pointer, align=1)
        else:
            arguments = [self._pointer, _INT32(1), self._active, self._type(None)]
            name = f"llvm.masked.load.{type_suffix(self._type)}.p0"
            stored = emit_c_call(builder, name, self._type, arguments)
        floats = self._like(ir.FloatType())
        if self._element == types.boolean:
            return builder.icmp_unsigned("!=", stored, self._type(None))
        if _half_kind(self._element) == "float16":
            return builder.fpext(builder.bitcast(stored, self._like(ir.HalfType())), floats)
        if _half_kind(self._element) == "bfloat16":
            widened = builder.zext(stored, self._like(_INT32))
            return builder.bitcast(builder.shl(widened, widened.type(16)), floats)
        return stored

    def store(self, vector: Any, bypass_cache: bool = False) -> None:
        builder = self._builder
        if self._element == types.boolean:
            vector = builder.zext(vector, self._type)
        elif _half_kind(self._element) == "float16":
            vector = builder.bitcast(builder.fptrunc(vector, self._like(ir.HalfType())), self._type)
        elif _half_kind(self._element) == "bfloat16":
            vector = self._round_to_bfloat16(vector)
        if self._active is not None:
            name = f"llvm.masked.store.{type_suffix(self._type)}.p0"
            arguments = [vector, self._pointer, _INT32(1), self._active]
            emit_c_call(builder, name, ir.VoidType(), arguments)
        elif bypass_cache:
            instruction = builder.store(vector, self._pointer, align=VECTOR_BYTES)
            instruction.set_metadata("nontemporal", builder.module.add_metadata([_INT32(1)]))
        else:
            builder.store(vector, self._pointer, align=1)

    def _round_to_bfloat16(self, floats: Any) -> Any:
        builder, words = self._builder, self._like(_INT32)
        bits = builder.bitcast(floats, words)
        is_odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        nearest = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), is_odd), words(16))
        is_nan = builder.fcmp_unordered("uno", floats, floats)
        return builder.trunc(builder.select(is_nan, words(0x7FC0), nearest), self._type)

    def _like(self, element: Any) -> Any:
        return ir.VectorType(element, self._lanes)


def _emit_clamp(builder: Any, count: Any, lanes: int) -> Any:
    positive = emit_c_call(builder, "llvm.smax.i64", WORD, [count, WORD(0)])
    return emit_c_call(builder, "llvm.smin.i64", WORD, [positive, WORD(lanes)])


def emit_first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    limit = emit_splat(builder, builder.trunc(_emit_clamp(builder, count, lanes), _INT32), lanes)
    return builder.icmp_signed("<", limit.type([_INT32(lane) for lane in range(lanes)]), limit)


@intrinsic
def lanes_of(typing: Any, array: Any) -> Any:
    """How many elements of `array` one register holds, as a constant."""
    element = _vector_of(array, types.literal(1)).element
    lanes = VECTOR_BYTES // (1 if element == types.boolean else element.bitwidth // 8)
    return types.literal(lanes)(array), lambda *_: WORD(lanes)


@intrinsic
def splat(typing: Any, scalar: Any, lanes: Any) -> Any:
    vector = Vector(types.unliteral(scalar), lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_as_vector(context, builder, values[0], scalar, vector)

    return vector(scalar, lanes), emit


@intrinsic
def first_lanes(typing: Any, count: Any, lanes: Any) -> Any:
    """True in the first `count` lanes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_first_lanes(builder, values[0], lanes.literal_value)

    return Vector(types.boolean, lanes.literal_value)(types.int64, lanes), emit


def _emit_load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    array, index, _, count = (*values, None)[:4]
    lanes = signature.return_type.lanes
    return Memory(context, builder, signature.args[0], array, index, lanes, count).load()


def _store_emitter(bypass_cache: bool) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, index, vector, count = (*values, None)[:4]
        lanes = signature.args[2].lanes
        memory = Memory(context, builder, signature.args[0], array, index, lanes, count)
        memory.store(vector, bypass_cache)
        return context.get_dummy_value()

    return emit


@intrinsic
def load(typing: Any, array: Any, index: Any, lanes: Any) -> Any:
    """`array[index : index + lanes]`. 16-bit floats arrive as float32."""
    return _vector_of(array, lanes)(array, types.int64, lanes), _emit_load


@intrinsic
def load_first(typing: Any, array: Any, index: Any, lanes: Any, count: Any) -> Any:
    """Like `load`, but reads at most `count` elements, and leaves the other lanes zero."""
    return _vector_of(array, lanes)(array, types.int64, lanes, types.int64), _emit_load


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    return types.none(array, types.int64, vector), _store_emitter(bypass_cache=False)


@intrinsic
def store_first(typing: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """Like `store`, but writes at most `count` elements."""
    return types.none(array, types.int64, vector, types.int64), _store_emitter(bypass_cache=False)


@intrinsic
def stream(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Store past the caches, at an address aligned to `VECTOR_BYTES`. End with `fence`."""
    return types.none(array, types.int64, vector), _store_emitter(bypass_cache=True)


@intrinsic
def fence(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emit_c_call(builder, FENCE, ir.VoidType(), [])
        return context.get_dummy_value()

    return types.none(), emit


@intrinsic
def select(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    vector = chosen if isinstance(chosen, Vector) else other

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        branches = zip(values[1:], (chosen, other), strict=True)
        return builder.select(
            values[0], *(emit_as_vector(context, builder, *pair, vector) for pair in branches)
        )

    return vector(mask, chosen, other), emit


@intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    return types.boolean(mask), _reduction_emitter("or")


@intrinsic
def all_lanes(typing: Any, mask: Any) -> Any:
    return types.boolean(mask), _reduction_emitter("and")


@intrinsic
def first_true(typing: Any, mask: Any) -> Any:
    """The index of the first true lane, of which there must be one."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(_emit_bits(builder, values[0]), _BIT(1))

    return types.int64(mask), emit


@intrinsic
def last_true(typing: Any, mask: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.sub(WORD(63), builder.ctlz(_emit_bits(builder, values[0]), _BIT(1)))

    return types.int64(mask), emit


def _emit_bits(builder: Any, mask: Any) -> Any:
    return builder.zext(builder.bitcast(mask, ir.IntType(mask.type.count)), WORD)


@intrinsic
def mask_from_bits(typing: Any, bits: Any, lanes: Any) -> Any:
    """Lane i is bit i."""
    count = lanes.literal_value

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = ir.VectorType(_INT32, count)
        if VECTOR_BYTES == 64:  # AVX-512 keeps a mask in a register of bits
            return builder.bitcast(
                builder.trunc(values[0], ir.IntType(count)), ir.VectorType(_BIT, count)
            )
        powers = words([_INT32(1 << lane) for lane in range(count)])
        chosen = builder.and_(emit_splat(builder, values[0], count), powers)
        return builder.icmp_unsigned("==", chosen, powers)

    return Vector(types.boolean, count)(types.uint32, lanes), emit


@intrinsic
def first_everywhere(typing: Any, vector: Any) -> Any:
    """The first lane's value in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_splat(builder, builder.extract_element(values[0], _INT32(0)), vector.lanes)

    return vector(vector), emit


def _reduction_emitter(name: str) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = f"llvm.vector.reduce.{name}.{type_suffix(values[0].type)}"
        return emit_c_call(builder, function, _BIT, values)

    return emit


# The builder's method for floats and for integers, or the symbol of a comparison.
_OPERATORS: dict[Any, tuple[str, str] | str] = {
    operator.add: ("fadd", "add"),
    operator.sub: ("fsub", "sub"),
    operator.mul: ("fmul", "mul"),
    operator.truediv: ("fdiv", ""),
    operator.and_: ("", "and_"),
    operator.or_: ("", "or_"),
    operator.xor: ("", "xor"),
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}


def _define_operator(function: Any, instruction: tuple[str, str] | str) -> None:
    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, operands: Any, keywords: Any) -> Any:
            vectors = {operand for operand in operands if isinstance(operand, Vector)}
            if len(vectors) != 1:
                return None
            (vector,) = vectors
            result = Vector(types.boolean, vector.lanes) if isinstance(instruction, str) else vector
            return result(*operands)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = next(kind for kind in signature.args if isinstance(kind, Vector))
        pairs = zip(values, signature.args, strict=True)
        left, right = (emit_as_vector(context, builder, *pair, vector) for pair in pairs)
        is_float = isinstance(vector.element, types.Float)
        if not isinstance(instruction, str):
            return getattr(builder, instruction[0 if is_float else 1])(left, right)
        if is_float:
            compare = builder.fcmp_unordered if instruction == "!=" else builder.fcmp_ordered
        else:
            is_signed = getattr(vector.element, "signed", False)
            compare = builder.icmp_signed if is_signed else builder.icmp_unsigned
        return compare(instruction, left, right)

    infer_global(function)(Typing)
    for number in (types.Number, types.Boolean):
        lower_builtin(function, Vector, number)(emit)
        lower_builtin(function, number, Vector)(emit)
    lower_builtin(function, Vector, Vector)(emit)


for _function, _instruction in _OPERATORS.items():
    _define_operator(_function, _instruction)

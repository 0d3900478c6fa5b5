"""The lowest layer of a kernel: compilation options, addresses and calls into C."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.np.arrayobj import populate_array

from opwright.models.dtypes import Array
from opwright.ops.kernel.pipeline import KernelCompiler

Function = TypeVar("Function", bound=Callable[..., Any])

WORD = ir.IntType(64)
BYTES = cgutils.voidptr_t
CACHE_LINE = 64
# Without Numba's runtime there are no reference counts to slow a loop or to leak when a kernel
# fails, and the machine code needs only the C library.
OPTIONS = {
    "_nrt": False,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "pipeline_class": KernelCompiler,
}


def jit(function: Function) -> Function:
    """Let kernels call `function`. It is compiled as part of each kernel that does."""
    return cast(Function, extending.register_jitable(**OPTIONS)(function))


def jit_inline(function: Function) -> Function:
    """`jit` for a step of an inner loop, so that vectors stay in registers and constants fold."""
    return cast(Function, extending.register_jitable(forceinline=True, **OPTIONS)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's `intrinsic`: `definition(typing, *types)` returns a signature and an emitter."""
    return cast(Callable[..., Any], extending.intrinsic(prefer_literal=True)(definition))


def emit_c_call(builder: Any, name: str, result: Any, arguments: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments)


def emit_jit_call(context: Any, builder: Any, function: Any, signature: Any, arguments: Any) -> Any:
    implementation = context.get_function(function, signature)
    context.add_linking_libs(getattr(implementation, "libs", ()))
    return implementation(builder, arguments)


def emit_indirect_call(builder: Any, address: Any, words: Sequence[Any]) -> Any:
    signature = ir.FunctionType(WORD, [WORD] * len(words))
    return builder.call(builder.inttoptr(address, signature.as_pointer()), words)


def emit_api_call(builder: Any, api: Any, slot: Any, words: Sequence[Any]) -> Any:
    """Emit `api[slot](*words)`."""
    table = builder.inttoptr(api, WORD.as_pointer())
    return emit_indirect_call(builder, builder.load(builder.gep(table, [slot])), words)


def emit_words(context: Any, builder: Any, tuple_type: Any, packed: Any) -> list[Any]:
    items = zip(cgutils.unpack_tuple(builder, packed), tuple_type, strict=True)
    return [context.cast(builder, item, kind, types.int64) for item, kind in items]


@intrinsic
def _array_at(typing: Any, address: Any, count: Any, dtype: Any) -> Any:
    """The `count` elements at `address`, as a flat array."""
    array_type = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(array_type)(context, builder)
        width = WORD(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
        data = builder.inttoptr(values[0], array.data.type)
        populate_array(array, data, [values[1]], [width], width, meminfo=None)
        return array._getvalue()

    return array_type(types.int64, types.int64, dtype), emit


array_at: Callable[[int, int, Any], Array] = _array_at


@intrinsic
def address_of(typing: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, values[0]).data, WORD)

    return types.int64(array), emit

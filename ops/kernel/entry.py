"""Wrapping a kernel as `OrtStatus *compute(state, OrtKernelContext *)`, for one kind of node."""

import gc
import re
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from opwright.models.dtypes import Array, DType
from opwright.models.errors import DefinitionError
from opwright.ops.kernel import exception_texts
from opwright.ops.kernel.native import (
    OPTIONS,
    WORD,
    array_at,
    emit_indirect_call,
    emit_jit_call,
    intrinsic,
    jit,
)
from opwright.ops.kernel.pipeline import linked
from opwright.ops.kernel.scope import CONTEXT_TYPE, Context, emit_scoped_call
from opwright.ops.kernel.tensors import Tensor, locate_input
from opwright.ops.machine.abi import SYMBOL, State
from opwright.ops.machine.variants import Variant
from opwright.ops.shapes import require


def llvm_source(kernel: Any, variant: Variant) -> tuple[str, bool]:
    """LLVM's text for `SYMBOL`, and whether it is free of this process's addresses."""
    readers = [_input_reader(index, *spec) for index, spec in enumerate(variant.inputs)]
    readers += [_attribute_reader(index, *spec) for index, spec in enumerate(variant.attributes)]
    read_arguments = _gathered(readers)
    # Always a fresh wrapper: the kernel may be a bare function, or one made for other options.
    body = jit(_copy(getattr(kernel, "py_func", kernel)))

    @jit
    def run(ctx: Context, state: int) -> None:
        body(ctx, *read_arguments(ctx, state))

    def module() -> None:
        _define_compute(run)

    # Compiling makes millions of objects, and scanning them for cycles takes a sixth of its time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        compiled = numba.njit((), no_cpython_wrapper=True, **OPTIONS)(module)
    except Exception as error:  # Numba's errors share no base class
        raise DefinitionError(f"its kernel does not compile: {_explain(error)}") from error
    finally:
        if was_collecting:
            gc.enable()
    source = exception_texts.in_place_of_pickles(linked(compiled.overloads[()].library))
    return source, "numba.dynamic.globals" not in source


def _copy(function: Any) -> Any:
    return type(function)(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )


def _explain(error: Exception) -> str:
    """The innermost of the errors that Numba nests, one for each call on the way to it."""
    text = str(error)
    innermost = text.rpartition("raised a specific error:")[2]
    places = re.findall(r"typing of call at (.*)|File (.*, line \d+)", innermost)
    cause = innermost.partition("During:")[0].partition("raised from")[0]
    lines = [line.strip() for line in cause.splitlines() if line.strip()]
    lines += list(dict.fromkeys(f"at {''.join(place)}" for place in places))[:4]
    if "NRT" in text or "returning of array" in text:
        lines.append(
            "A kernel cannot make arrays or strings, or raise with run-time values: "
            "use `scratch` for memory and `require` for errors."
        )
    return "\n".join(lines)


@intrinsic
def _define_compute(typing: Any, run: Any) -> Any:
    """Add `SYMBOL` to the module. Numba's own C wrapper would swallow failures."""
    run_signature = typing.resolve_function_type(run, (CONTEXT_TYPE, types.int64), {})

    def emit(context: Any, outer: Any, signature: Any, values: Any) -> Any:
        compute = ir.Function(outer.module, ir.FunctionType(WORD, [WORD, WORD]), SYMBOL)
        builder = ir.IRBuilder(compute.append_basic_block())
        state, handle = compute.args
        words = builder.inttoptr(state, WORD.as_pointer())
        api, report = (
            builder.load(builder.gep(words, [WORD(field.value)]))
            for field in (State.API, State.REPORT)
        )
        failure = emit_scoped_call(
            context, builder, run, run_signature, (api, handle, state), [state]
        )
        with builder.if_then(builder.icmp_unsigned("!=", failure, WORD(0))):
            builder.ret(emit_indirect_call(builder, report, [api, failure]))
        builder.ret(WORD(0))
        return context.get_dummy_value()

    return types.none(run), emit


def _input_reader(index: int, dtype: DType | None, complaint: str | None) -> Callable[..., Any]:
    def absent(ctx: Context, state: int) -> None:
        return None

    def tensor(ctx: Context, state: int) -> Tensor:
        address, count, shape = locate_input(ctx, index)
        return Tensor(array_at(address, count, dtype), shape)

    def scalar(ctx: Context, state: int) -> Any:
        address, count, shape = locate_input(ctx, index)
        require(shape.size == 0, message, shape.size)
        return array_at(address, count, dtype)[0]

    message = complaint or ""
    return absent if dtype is None else scalar if complaint else tensor


def _attribute_reader(index: int, kind: str, text: str) -> Callable[..., Any]:
    place, dtype = State.ATTRIBUTES + 2 * index, np.float64 if "float" in kind else np.int64

    def string(ctx: Context, state: int) -> str:
        return text

    def numbers(ctx: Context, state: int) -> Array:
        words = array_at(state, place + 2, np.int64)
        return array_at(state + 8 * words[place], words[place + 1], dtype)

    def number(ctx: Context, state: int) -> Any:
        return array_at(state + 8 * array_at(state, place + 1, np.int64)[place], 1, dtype)[0]

    return string if kind == "str" else numbers if kind in ("ints", "floats") else number


def _gathered(readers: list[Callable[..., Any]]) -> Callable[..., Any]:
    """One function that returns a tuple of what each reader returns."""
    read_all = tuple(map(jit, readers))

    @intrinsic
    def gather(typing: Any, ctx: Any, state: Any) -> Any:
        functions = [typing.resolve_value_type(reader) for reader in read_all]
        signatures = [typing.resolve_function_type(each, (ctx, state), {}) for each in functions]

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            results = [
                emit_jit_call(context, builder, function, each, values)
                for function, each in zip(functions, signatures, strict=True)
            ]
            return context.make_tuple(builder, signature.return_type, results)

        return types.Tuple([each.return_type for each in signatures])(ctx, state), emit

    return gather

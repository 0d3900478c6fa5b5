"""Calling NVIDIA's driver from compiled code, which looks each function up on its first call."""

import os
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opwright.ops.kernel.failure import emit_formatted_failure
from opwright.ops.kernel.native import BYTES, WORD, emit_c_call, emit_words, intrinsic
from opwright.ops.machine.cuda_driver import LIBRARY

_INT = ir.IntType(32)
_LONGEST_ERROR_NAME = 80


def _emit_call(context: Any, builder: Any, name: str, words: list[Any]) -> Any:
    def text(string: str) -> Any:
        return context.insert_const_string(builder.module, string)

    if (known := builder.module.globals.get(f"driver.{name}")) is None:
        known = ir.GlobalVariable(builder.module, BYTES, f"driver.{name}")
        known.linkage, known.initializer = "internal", BYTES(None)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(known))):
        library = emit_c_call(builder, "dlopen", BYTES, [text(LIBRARY), _INT(os.RTLD_NOW)])
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, library)):
            emit_formatted_failure(
                context, builder, f"there is no NVIDIA driver ({LIBRARY})", [], 0
            )
        builder.store(emit_c_call(builder, "dlsym", BYTES, [library, text(name)]), known)
    signature = ir.FunctionType(_INT, [WORD] * len(words))
    return builder.call(builder.bitcast(builder.load(known), signature.as_pointer()), words)


def _emit_checked_call(context: Any, builder: Any, name: str, words: list[Any]) -> None:
    code = _emit_call(context, builder, name, words)
    with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, code)):
        cause = cgutils.alloca_once_value(builder, BYTES(None))
        arguments = [builder.zext(code, WORD), builder.ptrtoint(cause, WORD)]
        _emit_call(context, builder, "cuGetErrorName", arguments)
        unknown = context.insert_const_string(builder.module, "an unknown error")
        named = builder.load(cause)
        text = builder.select(cgutils.is_null(builder, named), unknown, named)
        emit_formatted_failure(
            context, builder, f"{name} failed with %s", [text], _LONGEST_ERROR_NAME
        )


def driver_function(name: str, gives_a_result: bool = False) -> Callable[..., Any]:
    """`function(words)` for compiled code. A result is what C's first parameter receives."""

    @intrinsic
    def call(typing: Any, words: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = cgutils.alloca_once_value(builder, WORD(0))
            given = emit_words(context, builder, words, values[0])
            receiver = [builder.ptrtoint(result, WORD)] * gives_a_result
            _emit_checked_call(context, builder, name, [*receiver, *given])
            return builder.load(result)

        return types.int64(words), emit

    return call

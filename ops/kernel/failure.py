"""Failing in a kernel. A failure unwinds like any Numba exception; see `abi.Failure`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from opwright.ops.kernel.native import BYTES, WORD, emit_api_call, emit_c_call
from opwright.ops.machine.abi import Failure, Slot
from opwright.ops.shapes import require

_RECORD_BYTES = 64
_DIGITS = 20


def emit_throw(context: Any, builder: Any, failure: Any) -> None:
    """Leave the current function with the failure whose address is given."""
    status = context.call_conv._get_return_status(
        builder, callconv.RETCODE_USEREXC, builder.inttoptr(failure, callconv.excinfo_ptr_t)
    )
    context.call_conv.return_status_propagate(builder, status)


def emit_status_check(context: Any, builder: Any, status: Any) -> None:
    """Fail if a call into onnxruntime returned a status."""
    with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", status, WORD(0))):
        record = _emit_allocation(context, builder, 0)
        _emit_failure(context, builder, record, builder.inttoptr(status, BYTES), Failure.ORT_STATUS)


def emit_discard(builder: Any, api: Any, failure: Any) -> None:
    """Free a failure that will not be reported."""
    record = builder.inttoptr(failure, callconv.excinfo_ptr_t)
    length = builder.load(cgutils.gep_inbounds(builder, record, 0, 1))
    is_status = builder.icmp_signed("==", length, length.type(Failure.ORT_STATUS.value))
    with builder.if_then(is_status):
        status = builder.ptrtoint(builder.load(cgutils.gep_inbounds(builder, record, 0, 0)), WORD)
        emit_api_call(builder, api, WORD(Slot.ReleaseStatus.value), [status])
    with builder.if_then(builder.icmp_signed("<", length, length.type(0))):
        emit_c_call(builder, "free", ir.VoidType(), [builder.bitcast(record, BYTES)])


def _emit_allocation(context: Any, builder: Any, extra_bytes: int) -> Any:
    record = emit_c_call(builder, "malloc", BYTES, [WORD(_RECORD_BYTES + extra_bytes)])
    cgutils.guard_memory_error(context, builder, record, "out of memory")
    return record


def _emit_failure(context: Any, builder: Any, record: Any, payload: Any, kind: Failure) -> None:
    fields = builder.bitcast(record, callconv.excinfo_ptr_t)
    builder.store(payload, cgutils.gep_inbounds(builder, fields, 0, 0))
    builder.store(ir.IntType(32)(kind.value), cgutils.gep_inbounds(builder, fields, 0, 1))
    emit_throw(context, builder, builder.ptrtoint(record, WORD))


def emit_formatted_failure(
    context: Any, builder: Any, template: str, values: list[Any], value_bytes: int
) -> None:
    """Fail with what C's `snprintf` makes of the values."""
    capacity = len(template.encode()) + value_bytes + 1
    record = _emit_allocation(context, builder, capacity)
    text = builder.gep(record, [WORD(_RECORD_BYTES)])
    snprintf = ir.FunctionType(ir.IntType(32), [BYTES, WORD, BYTES], var_arg=True)
    pattern = context.insert_const_bytes(builder.module, template.encode() + b"\0")
    builder.call(
        cgutils.get_or_insert_function(builder.module, snprintf, "snprintf"),
        [text, WORD(capacity), pattern, *values],
    )
    _emit_failure(context, builder, record, text, Failure.TEXT)


@infer_global(require)
class _RequireTyping(AbstractTemplate):  # type: ignore[misc]
    prefer_literal = True

    def generic(self, arguments: Any, keywords: Any) -> Any:
        _, message, *numbers = arguments
        if isinstance(message, types.StringLiteral) and message.literal_value.count("{}") == len(
            numbers
        ):
            return types.none(types.boolean, message, *[types.int64] * len(numbers))
        return None


@lower_builtin(require, types.boolean, types.StringLiteral, types.VarArg(types.int64))  # type: ignore[untyped-decorator]
def _emit_require(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    condition, _, *numbers = values
    template = signature.args[1].literal_value.replace("%", "%%").replace("{}", "%lld")
    with cgutils.if_unlikely(builder, builder.not_(condition)):
        emit_formatted_failure(context, builder, template, numbers, _DIGITS * len(numbers))
    return context.get_dummy_value()

"""Running tasks on the session's thread pool. Numba's `prange` would start a rival pool."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from opwright.ops.kernel.failure import emit_discard, emit_status_check, emit_throw
from opwright.ops.kernel.native import WORD, emit_api_call, intrinsic
from opwright.ops.kernel.scope import CONTEXT_TYPE, emit_scoped_call
from opwright.ops.machine.abi import Slot


@intrinsic
def parallel_for(typing: Any, ctx: Any, task: Any, count: Any, arguments: Any) -> Any:
    """Run `task(ctx, index, *arguments)` for each index below `count`.

    Threads take the next index as they come free. The first failure stops the tasks that have
    not started, and becomes the caller's own.
    """
    task_signature = typing.resolve_function_type(task, (CONTEXT_TYPE, types.int64, *arguments), {})

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        api, handle, *_ = cgutils.unpack_tuple(builder, values[0])
        job_value = cgutils.make_anonymous_struct(builder, [WORD(0), api, handle, values[3]])
        job = cgutils.alloca_once_value(builder, job_value)
        worker = _emit_worker(context, builder.module, job.type, task, task_signature, arguments)
        with builder.if_then(builder.icmp_signed(">", values[2], WORD(0))):
            call = [handle, worker.ptrtoint(WORD), values[2], WORD(0), builder.ptrtoint(job, WORD)]
            status = emit_api_call(builder, api, WORD(Slot.KernelContext_ParallelFor.value), call)
            emit_status_check(context, builder, status)
        failure = builder.load(cgutils.gep_inbounds(builder, job, 0, 0))
        with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", failure, WORD(0))):
            emit_throw(context, builder, failure)
        return context.get_dummy_value()

    return types.none(ctx, task, types.int64, arguments), emit


def _emit_worker(
    context: Any, module: Any, job_type: Any, task: Any, task_signature: Any, arguments: Any
) -> Any:
    """Emit `void worker(job, index)`. A job is (first failure, api, handle, arguments)."""
    worker_type = ir.FunctionType(ir.VoidType(), [job_type, WORD])
    worker = ir.Function(module, worker_type, module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    job, index = worker.args
    first_failure, api, handle, packed = (
        cgutils.gep_inbounds(builder, job, 0, field) for field in range(4)
    )
    earlier = builder.load_atomic(first_failure, "monotonic", 8)
    with builder.if_then(builder.icmp_unsigned("==", earlier, WORD(0))):
        given = cgutils.unpack_tuple(builder, builder.load(packed), len(arguments))
        rest = [
            context.cast(builder, value, kind, wanted)
            for value, kind, wanted in zip(given, arguments, task_signature.args[2:], strict=True)
        ]
        failure = emit_scoped_call(
            context,
            builder,
            task,
            task_signature,
            (builder.load(api), builder.load(handle), WORD(0)),
            [index, *rest],
        )
        with cgutils.if_unlikely(builder, builder.icmp_unsigned("!=", failure, WORD(0))):
            exchange = builder.cmpxchg(first_failure, WORD(0), failure, "seq_cst")
            with builder.if_then(builder.not_(builder.extract_value(exchange, 1))):
                emit_discard(builder, builder.load(api), failure)
    builder.ret_void()
    return worker

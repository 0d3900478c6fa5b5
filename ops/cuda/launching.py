"""Launching Triton kernels from a compiled host function."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils
from numba.np.numpy_support import as_dtype

from opwright.models.dtypes import Array, DType
from opwright.ops.cuda import cubins
from opwright.ops.cuda.compilation import HIDDEN_PARAMETERS, Path, Variant, type_name, variant_of
from opwright.ops.cuda.cubins import MOST_DEVICES, Record
from opwright.ops.cuda.device_memory import stream_of
from opwright.ops.cuda.driver_calls import driver_function
from opwright.ops.kernel import Context, jit, require
from opwright.ops.kernel.native import WORD, array_at, intrinsic
from opwright.ops.machine import cuda_driver
from opwright.ops.machine.variants import stored_as

_current_device = driver_function("cuCtxGetDevice", gives_a_result=True)
_device_attribute = driver_function("cuDeviceGetAttribute", gives_a_result=True)
_load_module = driver_function("cuModuleLoadData", gives_a_result=True)
_get_function = driver_function("cuModuleGetFunction", gives_a_result=True)
_set_attribute = driver_function("cuFuncSetAttribute")
_launch_kernel = driver_function("cuLaunchKernel")


class Form(NamedTuple):
    """One compilation of a Triton kernel."""

    constants: Mapping[str, Any] = {}
    """A value for each `tl.constexpr` parameter."""
    aligned: Collection[str] = ()
    """The parameters whose pointers the host has found to be multiples of 16 bytes."""
    warps: int = 4
    stages: int = 3
    """Fewer are used on a card that has too few registers or too little shared memory."""
    registers: int | None = None
    """The most for a thread. The limit is dropped where it would make the kernel spill."""


def launcher(
    kernel: Any,
    forms: Form | Callable[[DType], Sequence[Form]] = Form(),  # noqa: B008
) -> Callable[..., None]:
    """Make `launch(ctx, programs, arguments, form=0)`, for a compiled host function to call.

    An array becomes a pointer, a float64 a float32, and None is compiled in. Other numbers keep
    their type, and tuples may hold any of these. `forms` may be a function of the dtype of the
    first array; `form` is then a position in its list. All are compiled when a session opens.
    """

    @intrinsic
    def table_for(typing: Any, arguments: Any) -> Any:
        listed = [forms] if isinstance(forms, Form) else forms(_first_dtype(arguments))
        variants = tuple(_variant(kernel, arguments, form) for form in listed)

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            table = builder.ptrtoint(cubins.declare_table(builder.module, variants), WORD)
            return context.make_tuple(builder, signature.return_type, [table, WORD(len(variants))])

        return types.UniTuple(types.int64, 2)(arguments), emit

    @jit
    def launch(ctx: Context, programs: int, arguments: Any, form: int = 0) -> None:
        table, form_count = table_for(arguments)
        require(0 <= form < form_count, "a kernel has no form {}", form)
        _launch(ctx, table, form, programs, _parameters_of(arguments))

    return launch


def _leaves(kind: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    if not isinstance(kind, types.BaseTuple):
        return [(path, types.unliteral(kind))]
    return [leaf for index, item in enumerate(kind) for leaf in _leaves(item, (*path, index))]


def _dtype(kind: Any) -> DType:
    if isinstance(kind, types.Array):
        return stored_as(as_dtype(kind.dtype))
    dtype: DType = as_dtype(kind)
    return np.dtype(np.float32) if dtype == np.float64 else dtype


def _first_dtype(arguments: Any) -> DType:
    return next(_dtype(kind) for _, kind in _leaves(arguments) if isinstance(kind, types.Array))


def _triton_type(kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        make = kind.instance_class._make if isinstance(kind, types.BaseNamedTuple) else tuple
        return make(map(_triton_type, kind))
    if isinstance(kind, types.NoneType | types.Boolean):
        return "constexpr" if kind is types.none else "i1"
    return "*" * isinstance(kind, types.Array) + type_name(_dtype(types.unliteral(kind)))


def _variant(kernel: Any, arguments: Any, form: Form) -> Variant:
    leaves = _leaves(arguments)
    absent = [(path, None) for path, kind in leaves if kind is types.none]
    aligned = [
        path
        for path, kind in leaves
        if isinstance(kind, types.Array) and kernel.arg_names[path[0]] in form.aligned
    ]
    given = list(map(_triton_type, arguments))
    variant = variant_of(kernel, given, absent, form.constants, aligned, form.warps)
    return variant._replace(stages=form.stages, registers=form.registers)


@intrinsic
def _parameters_of(typing: Any, arguments: Any) -> Any:
    """The address of a pointer to each parameter, in the calling function's frame."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        parameters = []
        for path, kind in _leaves(arguments):
            value = builder.extract_value(values[0], list(path))
            if isinstance(kind, types.Array):
                parameters.append(context.make_array(kind)(context, builder, value).data)
            elif isinstance(kind, types.Boolean):
                parameters.append(builder.zext(value, WORD))
            elif kind == types.float64:
                parameters.append(context.cast(builder, value, kind, types.float32))
            elif kind is not types.none:
                parameters.append(value)
        parameters += [WORD(0)] * HIDDEN_PARAMETERS
        places = [cgutils.alloca_once_value(builder, each) for each in parameters]
        pointers = cgutils.pack_array(builder, [builder.ptrtoint(each, WORD) for each in places])
        return builder.ptrtoint(cgutils.alloca_once_value(builder, pointers), WORD)

    return types.int64(arguments), emit


@jit
def _launch(ctx: Context, table: int, form: int, programs: int, parameters: int) -> None:
    require(programs <= cuda_driver.MOST_PROGRAMS, "cannot launch {} programs", programs)
    if programs <= 0:
        return
    device = _current_device(())
    require(device < MOST_DEVICES, "cannot launch on device {}", device)
    record = _loaded(table, form, device)
    function, threads = record[Record.FUNCTIONS + device], record[Record.THREADS.value]
    sizes = (programs, 1, 1, threads, 1, 1, record[Record.SHARED_BYTES.value])
    _launch_kernel((function, *sizes, stream_of(ctx), parameters, 0))


@jit
def _record(table: int, form: int, card: int) -> Array:
    words: int = Record.WORDS.value
    first = 1 + (form * array_at(table, 1, np.int64)[0] + card) * words
    return array_at(table + 8 * first, words, np.int64)


@jit
def _loaded(table: int, form: int, device: int) -> Array:
    """Threads that race here each load their own copy, which does no harm."""
    cards = range(array_at(table, 1, np.int64)[0])
    for card in cards:
        if _record(table, form, card)[Record.FUNCTIONS + device]:
            return _record(table, form, card)
    major = _device_attribute((cuda_driver.CAPABILITY_MAJOR, device))
    minor = _device_attribute((cuda_driver.CAPABILITY_MINOR, device))
    best = -1
    for card in cards:
        built_for = _record(table, form, card)[Record.CAPABILITY.value]
        # From 9.0 on, Triton uses instructions that the next minor version may lack.
        if built_for == 10 * major + minor or (major == 8 and 80 <= built_for < 80 + minor):
            best = card
    require(
        best >= 0,
        "this library has no code for a card of compute capability {}.{}; "
        "run `opwright build` again with --cuda-arch {}",
        major,
        minor,
        10 * major + minor,
    )
    record = _record(table, form, best)
    module = _load_module((table + record[Record.CUBIN.value],))
    function = _get_function((module, table + record[Record.NAME.value]))
    _set_attribute(
        (function, cuda_driver.MAX_DYNAMIC_SHARED_BYTES, record[Record.SHARED_BYTES.value])
    )
    record[Record.FUNCTIONS + device] = function
    return record

"""Running what the stand-in driver is asked to launch, in Triton's interpreter."""

import ctypes
import functools
import traceback
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter

from opwright.ops.bridge.c_api import callback
from opwright.ops.cuda.compilation import ALIGNMENT, HIDDEN_PARAMETERS, Cubin
from opwright.tools.gpu import stand_in


def leaves(types, path=()):
    for index, kind in enumerate(types):
        place = (*path, index)
        yield from leaves(kind, place) if isinstance(kind, tuple) else [(place, kind)]


def _dtype(kind):
    if kind.startswith("*"):
        return np.dtype(np.int64)
    return np.dtype(bool if kind == "i1" else f"{kind[0]}{int(kind.lstrip('fpiu')) // 8}")


@functools.cache
def _as_python(function):
    return interpreter.InterpretedFunction(function).rewrite()


def interpret(variant, parameters, programs):
    """Run a variant on exactly the types and parameters that its machine code would get.

    TRITON_INTERPRET would rule out compiling in the same process, so this drives the interpreter.
    """
    constants, remaining = dict(variant.constants), iter(parameters)

    def argument(path, kind):
        if isinstance(kind, tuple):
            items = [argument((*path, index), item) for index, item in enumerate(kind)]
            return getattr(kind, "_make", tuple)(items)
        if kind == "constexpr":
            return constants[path]
        data, element = np.array([next(remaining)]), tl.str_to_ty(kind, None)
        data = data.view(np.uint64) if element.is_ptr() else data
        return tl.tensor(interpreter.TensorHandle(data, element), element)

    def call(function, *arguments, **keywords):
        return _as_python(function.fn)(*arguments, **keywords)

    arguments = [argument((index,), kind) for index, kind in enumerate(variant.types)]
    scopes = [interpreter._patch_lang(each.fn) for each in (tl.sum, variant.kernel)]
    try:
        with mock.patch.object(triton.JITFunction, "__call__", call), np.errstate(all="ignore"):
            interpreter.interpreter_builder.set_grid_dim(programs, 1, 1)
            for index in range(programs):
                interpreter.interpreter_builder.set_grid_idx(index, 0, 0)
                variant.kernel(*arguments)
    finally:
        for scope in reversed(scopes):
            scope.restore()


class InterpretingDriver:
    """In place of machine code, which is slow to make, a cubin holds the number of its variant."""

    def __init__(self):
        self.library = stand_in.install()
        self.compiled, self.launched, self.streams = [], [], set()
        self._alive = []
        self.hook = ctypes.c_size_t.in_dll(self.library, "on_launch")
        self.hook.value = callback(self._launch, 4)

    def count(self, name):
        return ctypes.c_long.in_dll(self.library, name).value

    def compile_for(self, variant, capability):
        entry = [variant]
        self.compiled.append(entry)
        self._alive.append(entry)
        code = np.int64(id(entry)).tobytes()
        return Cubin(capability, code, variant.kernel.__name__, 32 * variant.warps, 1234, "")

    def _launch(self, cubin, sizes, stream, parameters):
        try:
            (variant,) = ctypes.py_object.from_address(cubin).value
            programs, *rest = (ctypes.c_uint * 7).from_address(sizes)
            assert rest == [1, 1, 32 * variant.warps, 1, 1, 1234]
            self.launched.append((variant, programs))
            self.streams.add(stream)
            interpret(variant, self._parameters(variant, parameters), programs)
        except BaseException:  # ctypes would report success
            traceback.print_exc()
            return 1
        return 0

    def _parameters(self, variant, address):
        kinds = [(path, kind) for path, kind in leaves(variant.types) if kind != "constexpr"]
        places = (ctypes.c_size_t * (len(kinds) + HIDDEN_PARAMETERS)).from_address(address)
        assert [ctypes.string_at(each, 8) for each in places[len(kinds) :]] == [bytes(8)] * 2
        numbers = {
            path: np.frombuffer(ctypes.string_at(place, _dtype(kind).itemsize), _dtype(kind))[0]
            for (path, kind), place in zip(kinds, places, strict=False)
        }
        assert not [path for path in variant.aligned if numbers[path] % ALIGNMENT]
        return numbers.values()

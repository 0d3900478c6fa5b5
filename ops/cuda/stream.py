"""The backend that launches on a GPU, on a stream that someone else owns."""

import contextlib
import functools
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from opwright.models.dtypes import Array
from opwright.ops.cuda.compilation import WARP_SIZE, Variant, compile_for, specialize
from opwright.ops.cuda.context import Buffer, Launch
from opwright.ops.cuda.driver import Driver

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_MAX_DYNAMIC_SHARED_BYTES = 8
# Triton ends each kernel's parameters with pointers to its own scratch memory.
_HIDDEN_PARAMETERS = [np.int64(0)] * 2


class Stream:
    def __init__(self, driver: Driver, handle: int) -> None:
        self._driver, self._handle = driver, c_void_p(handle)

    def launch(self, launch: Launch) -> None:
        variant, parameters = specialize(launch)
        values = [np.array(each) for each in (*parameters, *_HIDDEN_PARAMETERS)]
        pointers = (c_void_p * len(values))(*(value.ctypes.data for value in values))
        with self._current() as context:
            function, threads, shared_bytes = _load(self._driver, context, variant)
            sizes = (launch.programs, 1, 1, threads, 1, 1, shared_bytes)
            self._driver.call("cuLaunchKernel", function, *sizes, self._handle, pointers, None)

    def read(self, buffer: Buffer) -> Array:
        result = np.empty(buffer.shape, buffer.dtype)
        ends = c_void_p(result.ctypes.data), c_void_p(buffer.address)
        with self._current():
            self._driver.call("cuMemcpyDtoHAsync_v2", *ends, c_size_t(result.nbytes), self._handle)
            self._driver.call("cuStreamSynchronize", self._handle)
        return result

    @contextlib.contextmanager
    def _current(self) -> Iterator[int | None]:
        """Enter the stream's CUDA context, which the calling thread may never have used."""
        context = c_void_p()
        self._driver.call("cuStreamGetCtx", self._handle, byref(context))
        self._driver.call("cuCtxPushCurrent_v2", context)
        try:
            yield context.value
        finally:
            self._driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def _load(driver: Driver, context: int | None, variant: Variant) -> tuple[c_void_p, int, int]:
    """The function in the current context, its threads and its bytes of shared memory."""
    device = driver.number("cuCtxGetDevice")
    major = driver.number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
    minor = driver.number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
    compiled = compile_for(variant, 10 * major + minor)
    metadata = compiled.metadata
    module = driver.handle("cuModuleLoadData", compiled.asm["cubin"])
    function = driver.handle("cuModuleGetFunction", module, metadata.name.encode())
    driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, metadata.shared)
    return function, metadata.num_warps * WARP_SIZE, metadata.shared

"""Launching from Python, on a stream of the current device. A kernel is compiled on first use."""

import functools
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p

import numpy as np

from opwright.models.dtypes import Array, DType
from opwright.ops.cuda import compilation
from opwright.ops.cuda.compilation import HIDDEN_PARAMETERS, Cubin, Variant
from opwright.ops.machine.cuda_driver import MAX_DYNAMIC_SHARED_BYTES, system_driver


class Stream:
    def __init__(self, handle: int) -> None:
        self._driver, self._handle = system_driver(), c_void_p(handle)

    def launch(self, programs: int, variant: Variant, parameters: Sequence[np.generic]) -> None:
        values = [np.array(each) for each in (*parameters, *[np.int64(0)] * HIDDEN_PARAMETERS)]
        pointers = (c_void_p * len(values))(*(value.ctypes.data for value in values))
        function, cubin = _load(self._driver.number("cuCtxGetDevice"), variant)
        sizes = (programs, 1, 1, cubin.threads, 1, 1, cubin.shared_bytes)
        self._driver.call("cuLaunchKernel", function, *sizes, self._handle, pointers, None)

    def read(self, address: int, shape: Sequence[int], dtype: DType) -> Array:
        result = np.empty(shape, dtype)
        ends = c_void_p(result.ctypes.data), c_void_p(address)
        self._driver.call("cuMemcpyDtoHAsync_v2", *ends, c_size_t(result.nbytes), self._handle)
        self._driver.call("cuStreamSynchronize", self._handle)
        return result


@functools.cache
def _load(device: int, variant: Variant) -> tuple[c_void_p, Cubin]:
    driver = system_driver()
    cubin = compilation.compile_for(variant, driver.capability(device))
    module = driver.handle("cuModuleLoadData", cubin.code)
    function = driver.handle("cuModuleGetFunction", module, cubin.name.encode())
    driver.call("cuFuncSetAttribute", function, MAX_DYNAMIC_SHARED_BYTES, cubin.shared_bytes)
    return function, cubin

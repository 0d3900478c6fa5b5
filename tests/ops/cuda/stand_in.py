"""A stand-in for NVIDIA's driver, whose device memory is the host's.

It reads each launch's parameters as the PTX declares them, and interprets the kernel on them.
"""

import ctypes
import re
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p

import numpy as np

from opwright.ops.cuda.compilation import compile_for
from tests.ops.cuda.backends import interpret, leaves

CONTEXT = 0x7C00_0000_0001
_FIRST_MODULE = 0x7D00_0000_0000
_HANDLE, _NUMBER = POINTER(c_void_p), POINTER(c_int)
_PROTOTYPES = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [_NUMBER],
    "cuStreamGetCtx": [c_void_p, _HANDLE],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuCtxGetDevice": [_NUMBER],
    "cuDeviceGetAttribute": [_NUMBER, c_int, c_int],
    "cuModuleLoadData": [_HANDLE, c_void_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_void_p, c_size_t, c_void_p],
    "cuStreamSynchronize": [c_void_p],
}
_ERROR_NAME = b"CUDA_ERROR_UNKNOWN"


class StandIn:
    def __init__(self, failing=None):
        self.failing, self.calls, self.streams = failing, [], set()
        self.contexts, self.compiled, self.copies = [], [], []

    def compile_for(self, variant, capability):
        assert capability == 80
        self.compiled.append((variant, compile_for(variant, capability)))
        return self.compiled[-1][1]

    def __getattr__(self, name):
        def function(*arguments):
            self.calls.append(name)
            if name == self.failing:
                return 999
            try:
                self.answer(name, *arguments)
            except BaseException as error:  # ctypes would report success
                print(name, repr(error))
                return 1
            return 0

        typed = CFUNCTYPE(c_int, *_PROTOTYPES[name])(function)
        # Like a function of a real library, it does not tell its caller its parameters' types.
        bare = ctypes.cast(typed, CFUNCTYPE(c_int))
        bare.argtypes = None
        return bare

    def answer(self, name, *arguments):
        match name, *arguments:
            case "cuGetErrorName", _, text:
                text[0] = _ERROR_NAME
            case "cuDeviceGetCount", count:
                count[0] = 1
            case "cuStreamGetCtx", _, context:
                context[0] = CONTEXT
            case "cuCtxPushCurrent_v2", context:
                self.contexts.append(context)
            case "cuCtxPopCurrent_v2", context:
                context[0] = self.contexts.pop()
            case "cuDeviceGetAttribute", value, attribute, _:
                value[0] = {75: 8, 76: 0}[attribute]
            case "cuModuleLoadData", module, image:
                cubin = self.compiled[-1][1].asm["cubin"]
                assert self.contexts == [CONTEXT] and ctypes.string_at(image, len(cubin)) == cubin
                module[0] = _FIRST_MODULE + len(self.compiled) - 1
            case "cuModuleGetFunction", function, module, symbol:
                ptx = self.compiled[module - _FIRST_MODULE][1].asm["ptx"]
                assert f".entry {symbol.decode()}(" in ptx
                function[0] = module
            case "cuLaunchKernel", function, *sizes, stream, parameters, _:
                self.streams.add(stream)
                self.launch(*self.compiled[function - _FIRST_MODULE], sizes, parameters)
            case "cuMemcpyDtoHAsync_v2", target, source, size, _:
                self.copies.append((target, source, size))
            case "cuStreamSynchronize", _:
                while self.copies:
                    ctypes.memmove(*self.copies.pop())

    def launch(self, variant, compiled, sizes, parameters):
        ptx = compiled.asm["ptx"]
        threads = int(re.search(r"\.reqntid (\d+)", ptx)[1])
        assert self.contexts == [CONTEXT]
        assert sizes[1:] == [1, 1, threads, 1, 1, compiled.metadata.shared]
        declared = re.findall(r"\.param \.\w(\d+)", ptx.partition(".entry")[2].partition(")")[0])
        data = [
            ctypes.string_at(parameters[at], int(bits) // 8) for at, bits in enumerate(declared)
        ]
        assert data[-2:] == [bytes(8)] * 2
        kinds = [kind for kind in leaves(variant.types) if kind != "constexpr"]
        numbers = [
            np.frombuffer(raw, f"{kind[0].replace('*', 'i')}{len(raw)}")[0]
            for kind, raw in zip(kinds, data[:-2], strict=True)
        ]
        interpret(variant, numbers, sizes[0])

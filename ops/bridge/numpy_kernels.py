"""Running an op that has no kernel: its NumPy reference, on the session's own buffers."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from opwright.models.dtypes import Array, DType
from opwright.ops.bridge.c_api import Api
from opwright.ops.bridge.python_nodes import Compute, as_address
from opwright.ops.machine.abi import Slot
from opwright.ops.record import NUM_OUTPUTS, Binding, Op


@as_address
def address(
    api: Api, op: Op, binding: Binding, present: tuple[bool, ...], keywords: Mapping[str, Any]
) -> Compute:
    output_types = op.output_types(binding, keywords.get(NUM_OUTPUTS, len(op.outputs)))

    def compute(_state: int, context: int) -> int:
        try:
            inputs = [
                _input(api, context, index, operand.dtype(binding)) if present[index] else None
                for index, operand in enumerate(op.inputs)
            ]
            results = op.evaluate(inputs, keywords)
            if len(results) != len(output_types):
                raise ValueError(f"it gave {len(results)} outputs, expected {len(output_types)}")
            for index, (result, dtype) in enumerate(zip(results, output_types, strict=True)):
                _write_output(api, context, index, result, dtype)
        except BaseException as error:  # ctypes would print it and report success
            return api.status(f"{type(error).__name__}: {error}")
        return 0

    return compute


def _input(api: Api, context: int, index: int, dtype: DType) -> Array:
    value = api.fetch(Slot.KernelContext_GetInput, context, index)
    info = api.fetch(Slot.GetTensorTypeAndShape, value)
    shape = api.dimensions(info)
    api.raw(Slot.ReleaseTensorTypeAndShapeInfo, info)
    array = _view(api, value, shape, dtype)
    array.flags.writeable = False  # other nodes read it too
    return array


def _write_output(api: Api, context: int, index: int, result: Array, dtype: DType) -> None:
    if result.dtype != dtype:
        raise TypeError(f"output {index} is {result.dtype}, but the op declares {dtype}")
    shape = (ctypes.c_int64 * result.ndim)(*result.shape)
    if value := api.fetch(Slot.KernelContext_GetOutput, context, index, shape, result.ndim):
        _view(api, value, result.shape, dtype)[...] = result


def _view(api: Api, value: int, shape: tuple[int, ...], dtype: DType) -> Array:
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * size).from_address(api.fetch(Slot.GetTensorMutableData, value))
    return np.ndarray(shape, dtype, memoryview(memory))

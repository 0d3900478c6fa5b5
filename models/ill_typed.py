"""What a node computes if its types break ONNX's rules, so that a repair can be verified.

This works on values at run time, with NumPy's promotion. It shares nothing with the repairs, which
work on the graph with PyTorch's.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.defs import OpSchema

from opwright.models import dtypes
from opwright.models.dtypes import FLOAT16, DType
from opwright.models.graphs import element_type

_COUNTING = ("CumProd", "CumSum", "ReduceProd", "ReduceSum")
_MASKING = ("Add", "Mul", "Sub")
# From here on, float16 has no digits left for a score that is added.
_MASK_SIZED = 1024
_CHOOSING_A_TYPE = ("Cast", "Constant", "ConstantOfShape")


class LenientTypes:
    """Operands keep their values, and results are stored in the type that the file declares."""

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self._has_intervened = False

    def run(
        self,
        node: ir.Node,
        inputs: list[Any],
        evaluate: Callable[[list[Any]], Sequence[Any]],
        keeps_range: bool,
    ) -> Sequence[Any]:
        is_standard = not node.domain and onnx.defs.has(node.op_type, self._opset)
        if not is_standard or node.op_type == "SequenceConstruct":  # PyTorch's lists may be mixed
            return evaluate(inputs)
        if keeps_range and node.op_type in ("Cast", "CastLike") and _is_mask_sized(inputs[0]):
            self._has_intervened = True
            return inputs[:1]
        schema = onnx.defs.get_schema(node.op_type, self._opset)
        operands = _accepted(schema, node, inputs)
        is_ill_typed = any(new is not old for new, old in zip(operands, inputs, strict=True))
        self._has_intervened |= is_ill_typed
        results = list(evaluate(operands))
        if self._has_intervened and node.op_type in _MASKING and _is_mask_sized(results[0]):
            # onnxruntime does not round a masked score to float16 either.
            results = list(evaluate(list(map(_in_float32, operands))))
        if is_ill_typed and _gives_bool(schema, node, inputs):
            results[0] = results[0].astype(dtypes.BOOL)
        return [
            self._stored(node, value, result, is_ill_typed)
            for value, result in zip(node.outputs, results, strict=False)
        ]

    def _stored(self, node: ir.Node, value: ir.Value, result: Any, is_ill_typed: bool) -> Any:
        declared = element_type(value)
        if declared is None or not _is_number(result) or result.dtype == declared:
            return result
        if declared == dtypes.BOOL:  # PyTorch's exporter declares a count of bools so
            return result
        are_floats = dtypes.is_float(declared) and dtypes.is_float(result.dtype)
        self._has_intervened |= are_floats and node.op_type in _CHOOSING_A_TYPE
        if not self._has_intervened:
            return result
        if value.is_graph_output():
            return result.astype(declared)
        is_stored = not _is_mask_sized(result) if are_floats else is_ill_typed
        return result.astype(declared) if is_stored else result


def _is_mask_sized(data: Any) -> bool:
    is_float = _is_number(data) and dtypes.is_float(data.dtype)
    return is_float and bool((abs(data) >= _MASK_SIZED).any())


def _in_float32(data: Any) -> Any:
    return data.astype(dtypes.FLOAT32) if _is_number(data) and data.dtype == FLOAT16 else data


def _gives_bool(schema: OpSchema, node: ir.Node, inputs: list[Any]) -> bool:
    """As in NumPy, an op that keeps its operands' type keeps bool, unless it counts."""
    formals = zip(_formals(schema), inputs, strict=False)
    tied = [data for formal, data in formals if formal.type_str == schema.outputs[0].type_str]
    found = {data.dtype for data in tied if _is_number(data)}
    return found == {dtypes.BOOL} and node.op_type not in _COUNTING


def _formals(schema: OpSchema) -> Iterator[OpSchema.FormalParameter]:
    return itertools.chain(schema.inputs, itertools.cycle(schema.inputs[-1:]))


def _is_number(data: Any) -> bool:
    return isinstance(data, np.ndarray | np.generic) and data.dtype in dtypes.NUMBERS_AND_BOOL


def _accepted(schema: OpSchema, node: ir.Node, inputs: list[Any]) -> list[Any]:
    """The inputs in types that the op takes. Those that need no change are the same objects."""
    places: dict[str, list[int]] = {}
    for place, (data, formal) in enumerate(zip(inputs, _formals(schema), strict=False)):
        if _is_number(data) and formal.is_homogeneous:
            places.setdefault(formal.type_str, []).append(place)
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    operands = list(inputs)
    for variable, tied in places.items():
        dtype = _holding_all({inputs[place].dtype for place in tied})
        dtype = _allowed_type(node, dtype, allowed.get(variable, [variable]))
        for place in tied:
            if inputs[place].dtype != dtype:
                operands[place] = inputs[place].astype(dtype)
    return operands


def _holding_all(given: set[DType]) -> DType:
    """An integer beside a float takes the float's type."""
    chosen = set(filter(dtypes.is_float, given)) or given
    if len(chosen) == 1:
        return chosen.pop()
    return np.result_type(*(dtypes.FLOAT32 if each == dtypes.BFLOAT16 else each for each in chosen))


def _allowed_type(node: ir.Node, dtype: DType, allowed: Sequence[str]) -> DType:
    if f"tensor({ir.DataType.from_numpy(dtype).name.lower()})" in allowed:
        return dtype
    if list(allowed) == ["tensor(bool)"]:
        return dtypes.BOOL
    if dtypes.is_float(dtype):
        return dtype
    if not any("int" in each for each in allowed):
        return dtypes.FLOAT32
    is_counted_wider = node.op_type in _COUNTING and node.outputs[0].dtype == ir.DataType.INT64
    needs_int64 = dtype == dtypes.BOOL or is_counted_wider or list(allowed) == ["tensor(int64)"]
    return dtypes.INT64 if needs_int64 else dtype

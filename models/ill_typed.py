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
_CHOOSING_A_TYPE = ("Cast", "Constant", "ConstantOfShape")


class LenientTypes:
    """Operands keep their values, and outputs get the type that the file declares.

    In a model that needs this, float16 is held in float32, as onnxruntime does along a chain.
    Rounding at each node would overflow where the repaired model does not.
    """

    def __init__(self, opset: int) -> None:
        self._opset = opset
        self.is_needed = False
        """Whether an ill-typed node has been met. Until then, every node runs as usual."""
        self._held_wide: set[ir.Value] = set()

    def run(
        self,
        node: ir.Node,
        inputs: list[Any],
        evaluate: Callable[[list[Any]], Sequence[Any]],
        is_overflowing_cast: bool,
    ) -> Sequence[Any]:
        self.is_needed |= is_overflowing_cast
        wide = list(map(_in_float32, inputs)) if self.is_needed else inputs
        schema = self._schema(node)
        operands = _accepted(schema, node, wide) if schema else wide
        is_ill_typed = any(new is not old for new, old in zip(operands, wide, strict=True))
        results = list(evaluate(operands))
        self.is_needed |= is_ill_typed or _is_relabelled(node, results[0])
        if not self.is_needed:
            return results
        if schema and is_ill_typed and _gives_bool(schema, node, inputs):
            results[0] = results[0].astype(dtypes.BOOL)
        if self._gives_float16(node, inputs, results[0]):
            self._held_wide.update(node.outputs)
            if node.op_type == "Cast" and _is_float(inputs[0]):
                results[0] = inputs[0].astype(dtypes.FLOAT32)
        return [
            self._stored(value, result, is_ill_typed)
            for value, result in zip(node.outputs, results, strict=False)
        ]

    def _schema(self, node: ir.Node) -> OpSchema | None:
        # PyTorch puts tensors of several types in the lists that it passes to its own operators.
        if node.domain or node.op_type == "SequenceConstruct":
            return None
        is_known = onnx.defs.has(node.op_type, self._opset)
        return onnx.defs.get_schema(node.op_type, self._opset) if is_known else None

    def _gives_float16(self, node: ir.Node, inputs: list[Any], result: Any) -> bool:
        """Whether it would, if nothing were held in float32."""
        if node.op_type in _CHOOSING_A_TYPE:
            declared = element_type(node.outputs[0])
            return _is_float(result) and FLOAT16 in (result.dtype, declared)
        are_halves = [
            data.dtype == FLOAT16 or value in self._held_wide
            for value, data in zip(node.inputs, inputs, strict=True)
            if _is_float(data)
        ]
        return bool(are_halves) and all(are_halves)

    def _stored(self, value: ir.Value, result: Any, is_ill_typed: bool) -> Any:
        dtype = element_type(value)
        if dtype is None and value in self._held_wide and _is_float(result):
            dtype = FLOAT16
        # PyTorch's exporter declares a count of bools as bool.
        if dtype is None or dtype == dtypes.BOOL or not _is_number(result):
            return result
        is_stored = value.is_graph_output() or (is_ill_typed and not _is_float(result))
        return result.astype(dtype) if is_stored else result


def _is_relabelled(node: ir.Node, result: Any) -> bool:
    declared = element_type(node.outputs[0])
    if node.op_type not in _CHOOSING_A_TYPE or declared is None or not _is_float(result):
        return False
    return declared in dtypes.FLOATS and declared != result.dtype


def _is_float(data: Any) -> bool:
    return _is_number(data) and dtypes.is_float(data.dtype)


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

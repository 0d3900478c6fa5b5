"""What a model holds, which is enough to tell that most patterns cannot match in it."""

import functools

import onnx_ir as ir

from opwright.models.graphs import all_nodes, op_name, stored_tensors


class Census:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._ops = {op_name(node) for node in all_nodes(model)}

    def has_any(self, ops: tuple[str, ...]) -> bool:
        return not self._ops.isdisjoint(ops)

    @functools.cached_property
    def largest_constant(self) -> int:
        return max((tensor.size for tensor in stored_tensors(self._model)), default=0)

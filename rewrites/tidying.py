"""Dropping what a rewrite made needless, and declaring what it brought in."""

import onnx_ir as ir

from opwright.models.graphs import all_nodes, nested_graphs
from opwright.ops.record import DOMAIN_VERSION
from opwright.rewrites.opsets.moving import oldest_ir_version

_FIRST_IR_WITH_OVERLOADS = 10


class Tidier:
    """Remembers what a model used before, so that what it merely carried is left alone."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._domains, self._functions = _domains_in_use(model), _functions_in_use(model)
        self._had_overloads = _has_overloads(model)

    def tidy(self, newest_ir_version: int) -> None:
        model, in_use = self._model, _functions_in_use(self._model)
        for key, function in list(model.functions.items()):
            is_stale = function.opset_imports.get("", 0) not in (0, model.opset_imports[""])
            if key not in in_use and (key in self._functions or is_stale):
                del model.functions[key]
        domains = _domains_in_use(model)
        for domain in self._domains - domains - {""}:
            model.opset_imports.pop(domain, None)
        for domain in sorted(domains):
            model.opset_imports.setdefault(domain, DOMAIN_VERSION)
        model.ir_version = min(model.ir_version, newest_ir_version)
        if self._had_overloads and not _has_overloads(model):
            _drop_ir_version_of_overloads(model)


def _has_overloads(model: ir.Model) -> bool:
    return any(node.overload for node in all_nodes(model))


def _drop_ir_version_of_overloads(model: ir.Model) -> None:
    """A file that had this version only for its overloads would be refused by onnxruntime 1.17."""
    if model.ir_version == _FIRST_IR_WITH_OVERLOADS and not _has_4_bit_weights(model):
        model.ir_version = max(_FIRST_IR_WITH_OVERLOADS - 1, oldest_ir_version(model))


def _has_4_bit_weights(model: ir.Model) -> bool:
    weights = (each for graph in nested_graphs(model.graph) for each in graph.initializers.values())
    return any(each.dtype in (ir.DataType.INT4, ir.DataType.UINT4) for each in weights)


def _domains_in_use(model: ir.Model) -> set[str]:
    return {node.domain for node in all_nodes(model)}


def _functions_in_use(model: ir.Model) -> set[ir.OperatorIdentifier]:
    used: set[ir.OperatorIdentifier] = set()
    pending = [model.graph] if model.functions else []
    while pending:
        called = {node.op_identifier() for graph in nested_graphs(pending.pop()) for node in graph}
        pending += [model.functions[key].graph for key in (called & model.functions.keys()) - used]
        used |= called & model.functions.keys()
    return used

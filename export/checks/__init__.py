"""Signs that an exporter or a quantizer changed a model's meaning before any rewrite saw it."""

import onnx_ir as ir

from opwright.export.checks.filled_rows import unordered_rows
from opwright.export.checks.quantization import ruined_scales
from opwright.export.checks.splits import faulty_splits
from opwright.export.checks.warning import ExportWarning
from opwright.graph.facts import Facts

__all__ = ["ExportWarning", "find_warnings"]


def find_warnings(model: ir.Model) -> list[ExportWarning]:
    """Warnings about a model as it was loaded. The model is left as it is."""
    model = model.clone()
    nodes = Facts(model).sweep(model.graph)
    return [*faulty_splits(nodes, model), *unordered_rows(nodes), *ruined_scales(nodes)]

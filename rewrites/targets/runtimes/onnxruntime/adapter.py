import onnx_ir as ir

from opwright.models.graphs import all_nodes
from opwright.rewrites.targets.adapter import Adapter
from opwright.rewrites.targets.runtimes.onnxruntime import releases
from opwright.rewrites.targets.runtimes.onnxruntime.old_faults import OLD_FAULTS
from opwright.rewrites.targets.runtimes.onnxruntime.quirks import QUIRKS


def _requirements(release: str) -> list[str]:
    return [f"onnxruntime=={release}.*", "numpy<2" if release in ("1.17", "1.18") else "numpy"]


def _drop_unused_domains(model: ir.Model) -> None:
    """A release refuses a version of a domain that is newer than its own, used or not."""
    used = {"", *(node.domain for node in all_nodes(model))}
    for imports in (
        model.opset_imports,
        *(each.opset_imports for each in model.functions.values()),
    ):
        for domain in imports.keys() - used:
            del imports[domain]


ADAPTER = Adapter(
    "onnxruntime",
    releases.table,
    (*QUIRKS, *OLD_FAULTS),
    _requirements,
    finish=_drop_unused_domains,
)

from typing import Any

import onnx_ir as ir

from opwright.graph.schemas import NEWEST_OPSET, OLDEST_OPSET
from opwright.models.graphs import all_nodes
from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.onnxruntime_cpu import provider_settings
from opwright.rewrites.targets.running.process import Process
from opwright.rewrites.targets.runtimes.webgpu.contrib import FORMS
from opwright.rewrites.targets.runtimes.webgpu.quirks import QUIRKS
from opwright.rewrites.targets.shape_arithmetic import stays_on_cpu

# A probe of these passes without a kernel, because onnxruntime expands or folds the node.
_WITHOUT_KERNELS = ("CastLike", "LogSoftmax", "OptionalHasElement", "Swish")
# onnxruntime puts Transpose nodes around these, to move their channels last.
_TRANSPOSED = """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool
GlobalMaxPool GridSample InstanceNormalization MaxPool""".split()


def _table(survey: Survey) -> dict[str, Any]:
    ops = {op: entry for op, entry in survey.probe().items() if op not in _WITHOUT_KERNELS}
    if transposes := ops.get("Transpose"):
        last = max(_opsets(each)[1] for each in _kernels(transposes))
        ops |= {op: _until(last, ops[op]) for op in _TRANSPOSED if op in ops}
    settings = provider_settings()
    return {
        "description": f"{survey.process.version}, probed by running it",
        **settings,
        "opsets": [OLDEST_OPSET, settings["opsets"][1]],
        "ops": ops | dict.fromkeys(sorted(FORMS), True),
    }


def _kernels(entry: Any) -> list[dict[str, Any]]:
    return entry if isinstance(entry, list) else [{} if entry is True else entry]


def _opsets(kernel: dict[str, Any]) -> list[int]:
    return list(kernel.get("opsets", [1, NEWEST_OPSET]))


def _until(last: int, entry: Any) -> list[dict[str, Any]]:
    older = (each for each in _kernels(entry) if _opsets(each)[0] <= last)
    return [each | {"opsets": [min(end, last) for end in _opsets(each)]} for each in older]


def _cannot_judge(model: ir.Model, process: Process) -> str | None:
    kernels = (node for node in all_nodes(model) if node.domain == "com.microsoft")
    if any(node.op_type.endswith("Attention") for node in kernels) and process.call("is_software"):
        return "there is no GPU here, and the software adapter's attention is wrong from 32 tokens"
    return None


ADAPTER = Adapter(
    "webgpu",
    _table,
    QUIRKS,
    requirements=lambda _: ["onnxruntime", "onnxruntime-ep-webgpu"],
    excuses=stays_on_cpu,
    has_cpu_fallback=True,
    cannot_judge=_cannot_judge,
)

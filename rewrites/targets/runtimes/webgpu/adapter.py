from typing import Any

from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.onnxruntime_cpu import provider_settings


def _table(survey: Survey) -> dict[str, Any]:
    return {
        "description": f"{survey.process.version}, probed by running it",
        **provider_settings(),
        "ops": survey.probe(with_onnxruntime_ops=True),
    }


ADAPTER = Adapter("webgpu", _table, requirements=lambda _: ["onnxruntime", "onnxruntime-ep-webgpu"])

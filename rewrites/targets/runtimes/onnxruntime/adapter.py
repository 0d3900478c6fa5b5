from typing import Any

from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.runtimes.onnxruntime.quirks import QUIRKS


def _table(survey: Survey) -> dict[str, Any]:
    return {
        "description": f"the CPU provider of {survey.process.version}, probed by running it",
        "folds_constants": True,
        "expands_functions": True,
        "ops": survey.probe(with_onnxruntime_ops=True),
    }


def _requirements(release: str) -> list[str]:
    return [f"onnxruntime=={release}.*", "numpy<2" if release in ("1.17", "1.18") else "numpy"]


ADAPTER = Adapter("onnxruntime", _table, QUIRKS, _requirements)

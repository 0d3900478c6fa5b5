from typing import Any

from opwright.models.errors import InputError
from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.runtimes import published


def _table(survey: Survey) -> dict[str, Any]:
    if survey.source is None:
        raise InputError("give the path of onnx-tensorrt's docs/operators.md")
    release, opsets = published.tensorrt_release(markdown := survey.source.read_text("utf-8"))
    return {
        "description": f"{release}, from its op table; not run",
        "opsets": opsets,
        "folds_constants": True,
        "ops": published.tensorrt_ops(markdown),
    }


ADAPTER = Adapter("tensorrt", _table)

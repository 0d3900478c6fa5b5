import importlib.resources
from typing import Any

import onnxruntime

from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.onnxruntime_cpu import provider_settings
from opwright.rewrites.targets.runtimes import published

# Its table gives none.
_TYPES = ["bool", "float16", "float32", "int32", "int64"]
# From usability_checker.py, which onnxruntime ships beside the table.
_HIGHEST_RANK = 5
_PAGE = "tools/mobile_helpers/coreml_supported_mlprogram_ops.md"


def _table(survey: Survey) -> dict[str, Any]:
    host = f"onnxruntime {onnxruntime.__version__}"
    markdown = (importlib.resources.files(onnxruntime) / _PAGE).read_text("utf-8")
    return {
        "description": f"the Core ML provider of {host} (ML Program), from its op table; not run",
        **provider_settings(),
        "types": _TYPES,
        "highest_rank": _HIGHEST_RANK,
        "ops": published.coreml_ops(markdown),
    }


ADAPTER = Adapter("coreml", _table)

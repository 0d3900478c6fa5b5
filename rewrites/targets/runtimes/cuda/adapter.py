from typing import Any

import onnxruntime

from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.onnxruntime_cpu import provider_settings
from opwright.rewrites.targets.runtimes import published
from opwright.rewrites.targets.runtimes.cuda.quirks import QUIRKS
from opwright.rewrites.targets.shape_arithmetic import stays_on_cpu


def _table(survey: Survey) -> dict[str, Any]:
    host = f"onnxruntime {onnxruntime.__version__}"
    return {
        "description": f"the CUDA provider of {host}, from its registry; not run",
        **provider_settings(),
        "ops": published.cuda_ops(),
    }


ADAPTER = Adapter("cuda", _table, QUIRKS, excuses=stays_on_cpu, has_cpu_fallback=True)

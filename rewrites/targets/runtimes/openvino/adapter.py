from typing import Any

from opwright.graph import schemas
from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.runtimes.openvino.contrib import FORMS
from opwright.rewrites.targets.runtimes.openvino.narrowing import CONSTANT_OVER_32_BITS
from opwright.rewrites.targets.runtimes.openvino.quirks import QUIRKS


def _table(survey: Survey) -> dict[str, Any]:
    return {
        "description": f"the CPU back end of {survey.process.version}, probed by running it",
        "opsets": [1, schemas.NEWEST_OPSET],
        "folds_constants": True,
        "ops": survey.probe() | dict.fromkeys(sorted(FORMS), True),
    }


ADAPTER = Adapter(
    "openvino",
    _table,
    (*QUIRKS, CONSTANT_OVER_32_BITS),
    requirements=lambda _: ["openvino"],
    has_float64=False,
    adds_before_rounding=True,
)

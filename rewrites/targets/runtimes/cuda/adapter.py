from typing import Any

import onnxruntime

from opwright.graph.schemas import own_schemas
from opwright.models.errors import InputError
from opwright.rewrites.targets import onnxruntime_cpu, registries
from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.runtimes.cuda.quirks import QUIRKS
from opwright.rewrites.targets.shape_arithmetic import stays_on_cpu

_PROVIDER = "CUDAExecutionProvider"


def _table(survey: Survey) -> dict[str, Any]:
    if not (registered := onnxruntime_cpu.registry(_PROVIDER)):
        raise InputError("this needs onnxruntime-gpu and its CUDA libraries")
    ops = {}
    for domain, op_type in sorted(registered):
        if domain == "com.microsoft" or (domain == "" and (domain, op_type) in own_schemas()):
            kernels = onnxruntime_cpu.registered_kernels(_PROVIDER, domain, op_type)
            name = f"{domain}::{op_type}".removeprefix("::")
            ops[name] = registries.entry_of(domain, op_type, kernels)
    host = f"onnxruntime {onnxruntime.__version__}"
    return {
        "description": f"the CUDA provider of {host}, from its registry; not run",
        **onnxruntime_cpu.provider_settings(),
        "ops": ops,
    }


ADAPTER = Adapter("cuda", _table, QUIRKS, excuses=stays_on_cpu, has_cpu_fallback=True)

from typing import Any

import onnx_ir as ir

from opwright.rewrites.targets.adapter import Adapter, Survey
from opwright.rewrites.targets.objections import Objection, Severity
from opwright.rewrites.targets.quirks import EVERY_OP, Quirk
from opwright.rewrites.targets.runtimes.onnxruntime import releases
from opwright.rewrites.targets.runtimes.onnxruntime.adapter import ADAPTER as NATIVE

# Those of JavaScript's Tensor, which has no sequences or maps either.
_INTERFACE_TYPES = """bool float16 float32 float64 int16 int32 int4 int64 int8 string uint16 uint32
    uint4 uint64 uint8""".split()


_PACKED_OUTPUT = Quirk(
    EVERY_OP,
    lambda node: any(
        each.dtype in (ir.DataType.INT4, ir.DataType.UINT4) and each.is_graph_output()
        for each in node.outputs
    ),
    Objection("onnxruntime-web cannot return a 4-bit tensor", Severity.UNSUPPORTED_RESULT),
)


def _table(survey: Survey) -> dict[str, Any]:
    """It is built from the native release's source, and has no registry to read."""
    version = survey.process.version
    base, limits = releases.nearest(version.split()[-1]), releases.limits(survey)
    ops = survey.confirm(releases.ops_of(base), limits["opsets"][1])
    return {
        "extends": base,
        "description": f"{version} on WebAssembly under Node, probed by running it",
        **limits,
        "interface_types": _INTERFACE_TYPES,
        "faults": releases.faults_shown(survey),
        "ops": releases.differences(ops, base),
    }


ADAPTER = Adapter(
    "wasm",
    _table,
    (*NATIVE.quirks, _PACKED_OUTPUT),
    requirements=lambda _: ["onnxruntime-web"],
    finish=NATIVE.finish,
)

from opwright.rewrites.targets.adapter import Adapter
from opwright.rewrites.targets.runtimes.qnn import numbers, probes, quantized, quirks

ADAPTER = Adapter(
    "qnn",
    probes.write_table,
    (*numbers.QUIRKS, *quantized.QUIRKS, *quirks.QUIRKS),
    requirements=lambda _: ["onnxruntime", "onnxruntime-qnn"],
    tolerance=1e-2,
    computes_in_float16=True,
    excuses=quirks.takes_the_declared_shape,
)

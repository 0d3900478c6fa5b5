from opwright.rewrites.targets.adapter import Adapter, read_from_source
from opwright.rewrites.targets.runtimes.coreml.quirks import QUIRKS
from opwright.rewrites.targets.shape_arithmetic import stays_on_cpu

ADAPTER = Adapter("coreml", read_from_source, QUIRKS, excuses=stays_on_cpu, has_cpu_fallback=True)

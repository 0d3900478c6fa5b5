from opwright.rewrites.targets.adapter import Adapter, read_from_source
from opwright.rewrites.targets.runtimes.tensorrt.quirks import QUIRKS

ADAPTER = Adapter("tensorrt", read_from_source, QUIRKS)

"""The faults of some releases. `make table` runs each example, and names those that fail."""

from opwright.rewrites.targets.quirks import Quirk

OLD_FAULTS: tuple[Quirk, ...] = ()

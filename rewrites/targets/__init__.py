"""Targets: which nodes a runtime can run."""

from opwright.models.errors import InputError
from opwright.rewrites.targets.onnxruntime_cpu import OnnxRuntimeCpu
from opwright.rewrites.targets.target import Target

__all__ = ["PORTABLE", "Target", "find"]

PORTABLE = "portable"
CPU = "cpu"


def find(name: str | None, fuse: bool = False) -> Target:
    name = name or (CPU if fuse else PORTABLE)
    if name not in (PORTABLE, CPU):
        raise InputError(f"there is no target {name!r}; the targets are {PORTABLE} and {CPU}")
    return OnnxRuntimeCpu(name, fuses=fuse, standard_only=name == PORTABLE)

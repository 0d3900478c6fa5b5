"""The machines that kernels are compiled for."""

import functools
import os
from pathlib import Path
from typing import NamedTuple

from llvmlite import binding as llvm

_TYPICAL_CACHE_BYTES = 32 << 20


class Machine(NamedTuple):
    triple: str
    cpu: str
    features: str
    """In LLVM's spelling, such as "+avx2,+fma"."""
    last_cache_bytes: int = _TYPICAL_CACHE_BYTES

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512bw" in features else 32 if "+avx2" in features else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
# The machines in one library, by name, in the order that `best_instruction_set` in shim.c counts.
PLATFORMS = {
    "linux-x86_64": {
        "baseline": Machine(_X86, "x86-64", ""),
        "AVX2": Machine(_X86, "x86-64-v3", "+avx2"),
        "AVX-VNNI": Machine(_X86, "x86-64-v3", "+avx2,+avxvnni"),
        "AVX-512": Machine(_X86, "x86-64-v4", "+avx512bw"),
        "AVX-512 VNNI": Machine(_X86, "x86-64-v4", "+avx512bw,+avx512vnni"),
    },
    "linux-aarch64": {"NEON": Machine(_ARM, "generic", "+neon")},
}


@functools.cache
def host() -> Machine:
    """The machine that this process runs on."""
    # Numba's own settings, so that a machine can stand in for a lesser one.
    if cpu := os.environ.get("NUMBA_CPU_NAME"):
        features = os.environ.get("NUMBA_CPU_FEATURES", "")
    else:
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    sizes = [int(file.read_text().strip("K\n")) << 10 for file in files]
    largest = max(sizes, default=_TYPICAL_CACHE_BYTES)
    return Machine(llvm.get_process_triple(), cpu, features, largest)


_tuned_for: Machine | None = None


def tuned_for(machine: Machine | None = None) -> Machine:
    """The machine whose registers set the sizes of vectors and tiles in this process.

    Numba keeps each function that it has compiled, so the first call settles it: to `machine`, or
    else to the host. Code with those sizes is right on any machine, and fastest on this one.
    """
    global _tuned_for
    _tuned_for = _tuned_for or machine or host()
    return _tuned_for

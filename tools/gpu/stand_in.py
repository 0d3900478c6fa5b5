"""Putting a stand-in in the place of NVIDIA's driver, for the rest of this process."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from opwright.ops.bridge.cuda_nodes import CUDA
from opwright.ops.bridge.nodes import CPU
from opwright.ops.machine.cuda_driver import LIBRARY

# A CPU session then calls the CUDA kernels' host functions.
CUDA_KERNELS_ON_HOST = CUDA._replace(name=CPU.name)


@functools.cache
def install() -> ctypes.CDLL:
    """Call this before the real driver is loaded: a library is found again by its name."""
    with tempfile.TemporaryDirectory(prefix="opwright-") as folder:
        path, source = Path(folder, LIBRARY), Path(__file__).with_suffix(".c")
        command = ["cc", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", source, "-o", path]
        subprocess.run(list(map(str, command)), check=True)
        return ctypes.CDLL(str(path))

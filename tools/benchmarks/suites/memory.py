"""The peak memory of a new process that opens a model and runs it twice."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from opwright.tools.benchmarks.contenders import THREADS
from opwright.tools.benchmarks.results import Table
from opwright.tools.benchmarks.whole_models import entries

CASES = {
    "model.onnx": ((1, 32), (8, 512)),
    "distilbert": ((1, 32), (8, 512)),
    "whisper-encoder": ((1, 0),),
}
# The layout of the heap differs from one process to the next, and with it the peak.
_PROCESSES = 3
# VmHWM, because ru_maxrss starts at the parent's.
_RUN = f"""
import re, sys, numpy, onnxruntime
model, inputs, host = sys.argv[1:]
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = {THREADS}
if host == "kernels":
    import opwright
    opwright.register(options)
elif host != "stock":
    options.register_custom_ops_library(host)
session = onnxruntime.InferenceSession(model, options)
for _ in range(2):
    session.run(None, dict(numpy.load(inputs)))
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1])
"""


def peak_bytes(
    model: Path, inputs: Path, with_kernels: bool | Path, processes: int = _PROCESSES
) -> int:
    """The median over new processes. `inputs` is an .npz file, and a Path names a library."""
    host = "kernels" if with_kernels is True else with_kernels or "stock"
    command = [sys.executable, "-c", _RUN, str(model), str(inputs), str(host)]
    if host == "kernels":  # fills the kernel cache, so that no compiler is counted
        subprocess.check_output(command, timeout=600)
    peaks = (int(subprocess.check_output(command, timeout=600)) for _ in range(processes))
    return statistics.median_low(peaks) << 10


def tables() -> Iterator[Table]:
    options = ("`--fuse`", "`--precision 16`")
    headings = [f"{option}{host}" for option in options for host in ("", " without the kernels")]
    table = Table("Peak memory against the original", ["Case", "onnxruntime", *headings])
    for entry in entries(list(CASES)):
        for batch, length in CASES[entry.name]:
            inputs = entry.folder / "inputs.npz"
            np.savez(inputs, allow_pickle=False, **entry.inputs(batch, length, padded=False))
            original = peak_bytes(entry.original, inputs, with_kernels=False)
            shares = [
                peak_bytes(model, inputs, with_kernels) / original
                for model in (entry.fused(), entry.fused(precision=16))
                for with_kernels in (True, False)
            ]
            label = f"{entry.name}, {batch}x{length}" if length else entry.name
            table.rows.append([label, f"{original / 1e6:.0f} MB", *(f"{x:.2f}x" for x in shares)])
    yield table

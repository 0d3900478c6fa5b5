"""`make gpu-report`: every check and benchmark of the CUDA kernels, written to one file."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opwright.ops.machine.cuda_availability import obstacles, why_no_gpu
from opwright.tools.gpu.checks import COUNT_PREFIX

_PACKAGES = "triton", "numba", "torch", "onnx", "onnx-ir"
_SECONDS_IN_ALL, _MOST_PROCESSES, _MOST_FAULTS_SHOWN = 470, 16, 20
_SANITIZER = (
    *("compute-sanitizer", "--error-exitcode", "1", "--log-file", "/dev/stderr"),
    *("--kernel-name-exclude", "kns=native"),  # PyTorch's own
)


class Report:
    def __init__(self) -> None:
        self.has_failed = False
        self._deadline = time.monotonic() + _SECONDS_IN_ALL

    def _run(
        self, module: Sequence[str], under: Sequence[str] = (), settings: Mapping[str, str] = {}
    ) -> list[str]:
        """Its output, and then why it failed, if it did."""
        command = [*under, sys.executable, "-m", f"{__package__}.{module[0]}", *module[1:]]
        try:
            done = subprocess.run(
                command,
                capture_output=True,
                text=True,
                env={**os.environ, **settings},
                timeout=self._deadline - time.monotonic(),
            )
        except subprocess.TimeoutExpired:
            self.has_failed = True
            return ["It ran out of time. Run this again: compiled kernels are kept."]
        self.has_failed |= done.returncode != 0
        failure = [f"It ended with status {done.returncode}:", *done.stderr.splitlines()[-15:]]
        return done.stdout.splitlines() + (failure if done.returncode else [])

    def check(self, name: str, under: Sequence[str] = (), **settings: str) -> str:
        count, start = min(os.cpu_count() or 1, _MOST_PROCESSES), time.monotonic()
        shares = [("checks", name, str(index), str(count)) for index in range(count)]
        with ThreadPoolExecutor(count) as pool:
            outputs = pool.map(lambda share: self._run(share, under, settings), shares)
        lines = [line for output in outputs for line in output]
        counts = [line for line in lines if line.startswith(COUNT_PREFIX)]
        faults = [line for line in lines if line not in counts]
        runs = sum(int(line.removeprefix(COUNT_PREFIX)) for line in counts)
        self.has_failed |= bool(faults)
        summary = f"{runs} runs in {time.monotonic() - start:.0f} s"
        if not faults:
            return f"Passed: {summary}."
        shown = "\n".join(faults[:_MOST_FAULTS_SHOWN])
        return f"**FAILED**: {summary}, and {len(faults)} lines of faults.\n\n```\n{shown}\n```"

    def sections(self) -> Iterator[tuple[str, str]]:
        no_session = (lacks := "; ".join(obstacles())) and f"Not run: {lacks}."
        yield "Every sample, on PyTorch's buffers", self.check("buffers")
        yield "Every sample, in a CUDA session", no_session or self.check("session")
        where = "by PyTorch" if no_session else "in a CUDA session"
        yield f"Graph capture and replay, {where}", self.check("capture")
        yield "Speed", "\n".join(self._run(["benchmarks"]))
        if shutil.which(_SANITIZER[0]):
            yield (
                _SANITIZER[0],
                self.check("sanitizer", _SANITIZER, PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
            )
        else:
            yield _SANITIZER[0], "Not run: it is not on the PATH."


def _machine() -> str:
    try:
        import onnxruntime
        import torch

        card = torch.cuda.get_device_name()
    except (ImportError, AssertionError):
        sys.exit("this needs onnxruntime, and a build of PyTorch for CUDA")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES]
    return ", ".join([card, f"onnxruntime {onnxruntime.__version__}", *versions])


def main(path: Path) -> None:
    if reason := why_no_gpu():
        sys.exit(f"there is nothing to report: {reason}")
    report, text = Report(), f"# opwright on a GPU\n\n{_machine()}\n"
    for title, body in report.sections():
        print(section := f"\n## {title}\n\n{body}\n", end="", flush=True)
        path.write_text(text := text + section)
    print(f"\nWrote {path}.")
    sys.exit(report.has_failed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Running models in host.cpp, a program with onnxruntime and no Python in its process."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime

from opwright.models.dtypes import ONNX_CODES, Array

_DTYPES = {code: dtype for dtype, code in ONNX_CODES.items()}


class Outcome(NamedTuple):
    outputs: list[Array]
    seconds_to_open: float
    seconds_per_run: float


def compile_host(program: Path, compiler: str = "c++") -> Path:
    source = Path(__file__).with_name("host.cpp")
    subprocess.run([compiler, "-O1", source, "-o", program, "-ldl"], check=True, timeout=300)
    return program


def runtime_in(package: Path = Path(onnxruntime.__file__).parent) -> Path:
    """The library for C and C++ that onnxruntime's wheel holds."""
    return next(package.glob("capi/libonnxruntime.so*"))


@dataclass(frozen=True)
class Host:
    command: Sequence[str | Path]
    """The program, after any emulator or checker that runs it."""
    runtime: Path

    def run(
        self,
        kernels: Path | None,
        jobs: Sequence[tuple[onnx.ModelProto, Mapping[str, Array]]],
        sessions: int = 1,
        runs: int = 1,
        threads: int = 2,
    ) -> list[Outcome | str]:
        """For each pair of a model and its inputs, the outcome or the text of the error."""
        with tempfile.TemporaryDirectory() as name:
            folders = [Path(name, str(number)) for number in range(len(jobs))]
            for folder, (model, feeds) in zip(folders, jobs, strict=True):
                folder.mkdir()
                (folder / "model.onnx").write_bytes(model.SerializeToString())
                (folder / "inputs").write_bytes(b"".join(map(_encoded, feeds, feeds.values())))
            arguments = [self.runtime, kernels or "-", sessions, runs, threads, *folders]
            subprocess.run([*self.command, *map(str, arguments)], check=True, timeout=1500)
            return list(map(_outcome, folders))


def _encoded(name: str, array: Array) -> bytes:
    header = (name, ONNX_CODES[array.dtype], array.ndim, *array.shape, array.nbytes)
    return f"{' '.join(map(str, header))}\n".encode() + array.tobytes()


def _outcome(folder: Path) -> Outcome | str:
    if (folder / "error").exists():
        return (folder / "error").read_text()
    outputs = []
    with (folder / "outputs").open("rb") as file:
        while header := file.readline():
            code, _, *shape, size = map(int, header.split()[1:])
            outputs.append(np.frombuffer(file.read(size), _DTYPES[code]).reshape(shape))
    return Outcome(outputs, *map(float, (folder / "seconds").read_text().split()))

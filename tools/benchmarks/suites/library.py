"""The library of `opwright build` for a cross-encoder: building, opening and running it in C++."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import onnx
import onnxruntime

from opwright import pipeline
from opwright.models.dtypes import Array
from opwright.models.timing import duration, race
from opwright.session import InferenceSession
from opwright.tools.benchmarks import pretrained
from opwright.tools.benchmarks.host import Host, Outcome, compile_host, runtime_in
from opwright.tools.benchmarks.results import Table

_BUILD = "import sys, opwright; opwright.build(sys.argv[1], sys.argv[2])"
_ROUNDS, _THREADS = 3, 2
# A batch size, a length, and how many runs to time.
_CASES = ((1, 32, 200), (8, 128, 30), (8, 384, 10))


def _seconds_to_build(model: Path, library: Path) -> float:
    environment = os.environ | {"OPWRIGHT_CACHE_DIR": str(library.with_name("cache"))}
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", _BUILD, model, library], env=environment, check=True)
    return time.perf_counter() - start


def _in_python(model: Path, feeds: Mapping[str, Array]) -> Callable[[], object]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    return functools.partial(InferenceSession(model, options).run, None, feeds)


def _in_host(
    host: Host, library: Path | None, model: Path, feeds: Mapping[str, Array], runs: int
) -> Outcome:
    (outcome,) = host.run(library, [(onnx.load(model), feeds)], runs=runs, threads=_THREADS)
    if isinstance(outcome, str):
        raise RuntimeError(outcome)
    return outcome


def _opening(host: Host, library: Path, original: Path, fused: Path) -> Table:
    table = Table("Opening a session in C++", ["Model", "Time"])
    feeds = pretrained.text_inputs(1, 8)
    for label, kernels, model in (
        ("as exported, stock onnxruntime", None, original),
        ("fused, stock onnxruntime", None, fused),
        ("fused, with the library", library, fused),
    ):
        times = [_in_host(host, kernels, model, feeds, 1).seconds_to_open for _ in range(_ROUNDS)]
        table.rows.append([label, duration(min(times))])
    return table


def _running(host: Host, library: Path, fused: Path) -> Table:
    headings = ["Batch x tokens", "opwright.InferenceSession", "C++ with the library", "Ratio"]
    table = Table("Running the fused cross-encoder", headings)
    for batch, length, runs in _CASES:
        feeds = pretrained.text_inputs(batch, length)
        contender = {"python": functools.partial(_in_python, fused, feeds)}
        rounds = [
            (
                race(contender, rounds=1, seconds=0.6)["python"],
                _in_host(host, library, fused, feeds, runs).seconds_per_run,
            )
            for _ in range(_ROUNDS)
        ]
        python, native = map(min, zip(*rounds, strict=True))
        ratio = f"{native / python:.3f}"
        table.rows.append([f"{batch} x {length}", duration(python), duration(native), ratio])
    return table


def tables() -> Iterator[Table]:
    original = pretrained.exported("cross-encoder")
    with tempfile.TemporaryDirectory() as folder:
        fused, library = Path(folder, "fused.onnx"), Path(folder, "kernels.so")
        pipeline.rewrite(original, fuse=True, verify=False).save(fused)
        row = [
            duration(_seconds_to_build(fused, library)),
            f"{library.stat().st_size / 1e3:.0f} kB",
        ]
        yield Table("Building the library", ["From a cold cache", "Size"], [row])
        host = Host([compile_host(Path(folder, "host"))], runtime_in())
        yield _opening(host, library, original, fused)
        yield _running(host, library, fused)

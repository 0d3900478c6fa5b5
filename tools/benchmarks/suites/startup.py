"""How long a new process takes to import opwright and open a fused model."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from opwright import pipeline
from opwright.models import examples
from opwright.models.timing import duration
from opwright.tools.benchmarks import pretrained
from opwright.tools.benchmarks.results import Table

_OPEN = "import sys, opwright; opwright.InferenceSession(sys.argv[1])"


def _seconds_to_open(model: Path, cache: Path) -> float:
    start = time.perf_counter()
    environment = os.environ | {"OPWRIGHT_CACHE_DIR": str(cache)}
    subprocess.run([sys.executable, "-c", _OPEN, model], env=environment, check=True, timeout=120)
    return time.perf_counter() - start


def tables() -> Iterator[Table]:
    table = Table("Opening a session, whole process", ["Model", "Cold cache", "Warm cache"])
    for example in (*examples.paths(), pretrained.exported("cross-encoder")):
        with tempfile.TemporaryDirectory() as folder:
            model, cache = Path(folder, "fused.onnx"), Path(folder, "cache")
            pipeline.rewrite(example, fuse=True, verify=False).save(model)
            cold = _seconds_to_open(model, cache)
            warm = min(_seconds_to_open(model, cache) for _ in range(5))
        table.rows.append([example.name, duration(cold), duration(warm)])
    yield table

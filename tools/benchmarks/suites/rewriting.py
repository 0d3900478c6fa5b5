"""Rewriting long graphs and large weights, whole process, beside onnxsim and onnxslim."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from opwright.models.timing import duration
from opwright.tools.benchmarks.results import OURS, Table

_WIDTH = 4096  # 67 MB a layer
_PATIENCE_SECONDS = 120
# A virtual machine's first use of a page of memory can cost more than copying it.
_ROUNDS = 3
# Each reads IN and writes OUT, and none checks its result.
_COMMANDS = {
    OURS: ["rewrite", "IN", "-o", "OUT", "--fuse", "--no-verify"],
    "onnxsim": ["IN", "OUT"],
    "onnxslim": ["IN", "OUT"],
}
# A child process inherits its parent's peak memory, so a small process launches each tool.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[2:], check=True, timeout=float(sys.argv[1]), stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def write_layers(path: Path, layers: int, width: int, own_weights: bool) -> Path:
    """Five nodes a layer, one of them a masked fill. Its own weights go to a data file."""

    def weights(seed: int) -> ir.Value:
        shape, name = ir.Shape([width, width]), f"weights{seed}"
        tensor = ir.LazyTensor(
            lambda: ir.tensor(np.random.default_rng(seed).random((width, width), np.float32)),
            ir.DataType.FLOAT,
            shape,
            name=name,
        )
        return ir.val(name, const_value=tensor)

    x = y = ir.val("x", ir.DataType.FLOAT, ["batch", width])
    mask = ir.val("mask", ir.DataType.BOOL, ["batch", width])
    fill = ir.val("fill", const_value=ir.tensor(np.float32(-1), name="fill"))
    matrices = [weights(seed) for seed in range(layers if own_weights else 1)]
    tape = ir.tape.Tape()
    for layer in range(layers):
        hidden = tape.op("Tanh", [tape.op("MatMul", [y, matrices[layer % len(matrices)]])])
        y = tape.op("Relu", [tape.op("Add", [tape.op("Where", [mask, fill, hidden]), y])])
    y.type, y.shape = x.type, x.shape
    graph = ir.Graph(
        [x, mask],
        [y],
        nodes=tape.nodes,
        initializers=[fill, *matrices],
        opset_imports={"": 18},
        name="layers",
    )
    data_file = f"{path.name}.data" if own_weights else None
    ir.save(ir.Model(graph, ir_version=10), path, external_data=data_file)
    return path


def measure(tool: str, model: Path) -> tuple[float, int] | str:
    """Seconds and peak bytes, or why there are none."""
    with tempfile.TemporaryDirectory() as folder:
        paths = {"IN": str(model), "OUT": str(Path(folder, "out.onnx"))}
        command = [
            str(Path(sys.executable).with_name(tool)),
            *(paths.get(word, word) for word in _COMMANDS[tool]),
        ]
        os.sync()  # so that one tool's writes do not slow the next
        start = time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-S", "-c", _MEASURE, str(_PATIENCE_SECONDS), *command],
            capture_output=True,
            text=True,
            cwd=folder,
        )
        seconds = time.perf_counter() - start
    if done.returncode:
        return f"over {_PATIENCE_SECONDS} s" if "TimeoutExpired" in done.stderr else "failed"
    return seconds, int(done.stdout) * 1024


def _best(results: Sequence[tuple[float, int] | str]) -> str:
    if not (finished := [each for each in results if not isinstance(each, str)]):
        return str(results[0])
    seconds, peak = min(finished)
    return f"{duration(seconds)}, {peak / 1e6:.0f} MB"


def tables(node_counts: tuple[int, ...] = (10_000, 100_000), layers: int = 38) -> Iterator[Table]:
    tools = [tool for tool in _COMMANDS if importlib.util.find_spec(tool)]
    table = Table("Rewriting without verification: time and peak memory", ["Model", *tools])
    cases = {f"{count:,} nodes": (count // 5, 16, False) for count in node_counts}
    cases[f"{layers * _WIDTH**2 * 4 / 1e9:.2f} GB of weights"] = (layers, _WIDTH, True)
    for label, case in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            model = write_layers(Path(folder, "model.onnx"), *case)
            rounds = [[measure(tool, model) for tool in tools] for _ in range(_ROUNDS)]
            table.rows.append([label, *map(_best, zip(*rounds, strict=True))])
    yield table

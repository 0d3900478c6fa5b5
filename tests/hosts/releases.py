"""Older releases of onnxruntime, each in a virtual environment of its own."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import ROOT, as_proto

RELEASES = ("1.17.3", "1.20.1", "1.23.2")


def environment(name, packages):
    """The interpreter of a virtual environment that holds these packages."""
    folder = ROOT / "build/hosts" / name
    python, installed = folder / "bin/python", folder / "installed"
    if not installed.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True, timeout=300)
        command = [python, "-m", "pip", "install", "-q", "--no-compile", *packages]
        subprocess.run(command, check=True, timeout=900)
        installed.touch()
    return python


def interpreter(release):
    numpy = "numpy<2" if release == RELEASES[0] else "numpy"
    return environment(release, [f"onnxruntime=={release}", numpy])


def run_on(release, jobs):
    """For each pair of a model and its inputs, the outputs or the text of the error."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.onnx") for number in range(len(jobs))]
        for path, (model, feeds) in zip(paths, jobs, strict=True):
            path.write_bytes(as_proto(model).SerializeToString())
            np.savez(path.with_suffix(".npz"), **{k: _storable(v) for k, v in feeds.items()})
        command = [interpreter(release), Path(__file__).with_name("run_jobs.py"), folder]
        subprocess.run(command, check=True, timeout=900)
        return [_outcome(path) for path in paths]


def _storable(array):
    return array.astype(str) if array.dtype == object else array


def _outcome(path):
    if path.with_suffix(".error").exists():
        return path.with_suffix(".error").read_text()
    with np.load(path.with_suffix(".out.npz")) as outputs:
        return [x.astype(object) if x.dtype.kind == "U" else x for x in outputs.values()]

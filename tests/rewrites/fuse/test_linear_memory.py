"""The peak memory of a fused file, in a process of its own."""

import numpy as np
import onnx
import pytest

import opwright
from opwright.tools.benchmarks.suites.memory import peak_bytes
from tests.verification.models import model, normal

LAYERS, WIDTH = 6, 1024


@pytest.mark.parametrize("precision", [32, 16])
def test_the_stored_bodies_make_no_copy_of_the_weights(precision, tmp_path):
    nodes = "  ".join(f"x{i + 1} = Gemm<transB = {i % 2}>(x{i}, w{i})" for i in range(LAYERS))
    weights = {f"w{i}": normal(WIDTH, WIDTH, seed=i) for i in range(LAYERS)}
    head = f"g (float[n, {WIDTH}] x0) => (float[n, {WIDTH}] x{LAYERS})"
    original = model(f"{head} {{ {nodes} }}", **weights)
    paths = tmp_path / "original.onnx", tmp_path / "fused.onnx"
    onnx.save(original, paths[0])
    opwright.rewrite(original, fuse=True, precision=precision, verify=False).save(paths[1])
    np.savez(tmp_path / "inputs.npz", x0=normal(2, WIDTH))
    before, after = (peak_bytes(path, tmp_path / "inputs.npz", False, 1) for path in paths)
    assert after - before < sum(each.nbytes for each in weights.values()) * 0.9

"""Worker processes, copied caches, late threads and long lives."""

import os
import platform
from pathlib import Path

import numpy as np
import pytest

import opwright
from tests.support import parse, python

OPEN = """
import sys, numpy as np, opwright
session = opwright.InferenceSession(sys.argv[1])
feeds = {"x": np.ones((600, 999), np.float32), "mask": np.arange(999) % 3 == 0}
def is_right(_=None):
    return np.array_equal(session.run(None, feeds)[0], np.where(feeds["mask"], -7, feeds["x"]))
"""


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    model = parse("""g (float[b, n] x, bool[k] mask) => (float[b, n] y) <float value = {-7}> {
        y = Where(mask, value, x) }""")
    path = tmp_path_factory.mktemp("fused") / "fill.onnx"
    opwright.rewrite(model, fuse=True).save(path)
    return path


def assert_prints_true(script, *arguments, **environment):
    done = python(script, *arguments, env=os.environ | environment, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


def test_spawned_workers(fused, tmp_path):
    (tmp_path / "worker.py").write_text(OPEN)
    script = """import multiprocessing, worker
with multiprocessing.get_context("spawn").Pool(2) as pool:
    print(pool.map(worker.is_right, range(4)) == [True] * 4)
    pool.close()
    pool.join()"""
    assert_prints_true(script, fused, PYTHONPATH=str(tmp_path))


def test_a_thread_opens_and_runs_sessions_after_the_main_one_has_ended(fused):
    script = """
import threading
def serve():
    global session
    threading.main_thread().join()
    session = opwright.InferenceSession(sys.argv[1])
    print(all(is_right() for _ in range(20)))
threading.Thread(target=serve).start()"""
    assert_prints_true(OPEN + script, fused)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_code_for_another_cpu_is_never_loaded(fused, tmp_path):
    script, cache = OPEN + "print(is_right())", str(tmp_path)
    assert_prints_true(script, fused, OPWRIGHT_CACHE_DIR=cache, NUMBA_CPU_NAME="x86-64")
    (foreign,) = tmp_path.iterdir()
    assert_prints_true(script, fused, OPWRIGHT_CACHE_DIR=cache)
    (own,) = set(tmp_path.iterdir()) - {foreign}
    own.write_bytes(foreign.read_bytes())
    assert_prints_true(script, fused, OPWRIGHT_CACHE_DIR=cache)
    assert own.read_bytes() != foreign.read_bytes()


@pytest.mark.slow
def test_memory_stays_flat_over_a_million_runs_of_which_some_fail(fused):
    import onnxruntime

    session, options = opwright.InferenceSession(fused), onnxruntime.RunOptions()
    options.log_severity_level = 4
    feeds = {"x": np.ones((2, 3), np.float32), "mask": np.ones(3, bool)}
    bad_feeds = feeds | {"mask": np.ones(2, bool)}

    def resident_bytes_after(runs):
        for _ in range(runs // 10):
            for _ in range(9):
                session.run(None, feeds)
            with pytest.raises(Exception, match="broadcast"):
                session.run(None, bad_feeds, options)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    warm = resident_bytes_after(50_000)
    assert resident_bytes_after(1_000_000) - warm < 1 << 20

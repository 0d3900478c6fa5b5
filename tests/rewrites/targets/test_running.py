"""A runtime in a process of its own."""

import ml_dtypes
import numpy as np
import pytest

from opwright.models.errors import RunError
from opwright.rewrites.targets import adapter
from opwright.rewrites.targets.running.process import CrashError, Process
from opwright.tools.targets.environments import process_of
from tests.support import assert_same, parse

NEG = parse("g (float[2] x) => (float[2] y) {y = Neg(x)}")
X = np.float32([1, -2])


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("int64[2]", np.int64([2**62, -1])),
        ("float[0,3]", np.zeros((0, 3), np.float32)),
        ("bool", np.array(True)),
        ("string[2]", np.array(["é\n", ""], object)),
        ("bfloat16[2]", np.array([1.5, -3e38], ml_dtypes.bfloat16)),
        ("seq(float[N])", [X, X[:1]]),
    ],
)
def test_data_passes_both_ways(kind, data):
    model = parse(f"g ({kind} x) => ({kind} y) {{y = Identity(x)}}")
    assert_same(process_of("cpu").load(model)({"x": data}), [data])


def test_an_earlier_model_still_runs_after_a_refusal():
    run = process_of("cpu").load(NEG)
    with pytest.raises(RunError, match="Unheard"):
        process_of("cpu").load(parse("g (float x) => (float y) {y = Unheard(x)}"))
    assert_same(run({"x": X}), [-X])


def test_a_hang_and_a_crash_are_survived():
    endless = parse("""g (bool go, float x) => (float y) {
        y = Loop("", go, x) <body = b (int64 i, bool c, float v) => (bool d, float w)
            {d = Identity(c) w = Neg(v)}>}""")
    with Process(adapter.find("onnxruntime")) as process:
        run = process.load(endless)
        process.timeout_seconds = 0.2
        with pytest.raises(CrashError, match="hung"):
            run({"go": np.array(True), "x": X[0]})
        process.timeout_seconds = 60
        run = process.load(NEG)
        process._child.kill()
        with pytest.raises(CrashError, match="ended with status -9"):
            run({"x": X})
        assert_same(run({"x": X}), [-X])

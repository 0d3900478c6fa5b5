"""Models with data files, and the command run inside the test's own process."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from opwright.tools import cli
from tests.support import assert_same, parse

SIZE = 4096


def write_model(path, step=1, location=None, **saving):
    """Its Where on int16 needs rewriting. It gives `x + 3 * step` for positive `x`."""
    model = parse(f"""g (int16[{SIZE}] x) => (int16[{SIZE}] y) <float zero = {{0}}> {{
        wide = Cast<to=1>(x)  once = Add(wide, a)  twice = Add(once, b)  sum = Cast<to=5>(twice)
        positive = Greater(wide, zero)  y = Where(positive, sum, x) }}""")
    for name, value in (("a", step), ("b", 2 * step)):
        model.graph.initializer.append(numpy_helper.from_array(np.full(SIZE, value, "f"), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    location = location or f"{path.name}.data"
    onnx.save(model, path, save_as_external_data=True, location=location, **saving)
    return path


def assert_runs(path, step=1):
    x = np.arange(SIZE, dtype=np.int16)
    actual = onnxruntime.InferenceSession(path).run(None, {"x": x})
    assert_same(actual, [np.where(x > 0, x + 3 * step, x)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def status_of(*arguments):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_:
        patch.setattr(sys, "argv", ["opwright", *map(str, arguments)])
        cli.main()
    return exit_.value.code

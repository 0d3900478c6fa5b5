"""How much a Python thread that never rests delays a run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import onnx.parser

from opwright import pipeline
from opwright.models.timing import duration, race
from opwright.tools.benchmarks.contenders import on_onnxruntime, on_opwright
from opwright.tools.benchmarks.results import OURS, Table

_SHAPE = (512, 512)
# A kernel that took the GIL would wait for it once for each of these.
_FILLS = 8


@contextmanager
def _busy_thread() -> Iterator[None]:
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def tables() -> Iterator[Table]:
    fills = (f"t{n} = Where(mask, fill, x{n})  x{n + 1} = Neg(t{n})" for n in range(_FILLS))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 18]>
        fills (float[b, n] x0, bool[b, n] mask) => (float[b, n] x{_FILLS})
        <float fill = {{-1}}> {{ {" ".join(fills)} }}""")
    random = np.random.default_rng(0)
    feeds = {"x0": random.random(_SHAPE, np.float32), "mask": random.random(_SHAPE) < 0.5}
    contenders = {
        OURS: partial(on_opwright, pipeline.rewrite(model, fuse=True).to_proto(), feeds),
        "onnxruntime": partial(on_onnxruntime, model, feeds),
    }
    alone = race(contenders)
    with _busy_thread():
        beside = race(contenders, seconds=0.5)
    table = Table("A run beside a busy Python thread", ["Runtime", "Alone", "Beside it", "Delay"])
    for name in contenders:
        times = alone[name], beside[name], beside[name] - alone[name]
        table.rows.append([name, *map(duration, times)])
    yield table

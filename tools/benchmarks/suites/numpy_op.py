"""One NumPy function as a user's op, against the same function through onnxruntime-extensions."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime

from opwright import session
from opwright.graph.sample_models import sample_model
from opwright.models.dtypes import Array
from opwright.models.runners import OnnxRuntimeRunner
from opwright.models.timing import race
from opwright.ops.define import define_op
from opwright.ops.record import Sample
from opwright.tools.benchmarks.contenders import THREADS, on_opwright
from opwright.tools.benchmarks.results import OURS, Table, speedups

SHAPES = {"4 kB": (32, 32), "1 MB": (512, 512), "16 MB": (2048, 2048)}


def doubled(x: Array) -> Array:
    return x + x


def on_extensions(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> Callable[[], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session.register_extensions(options)
    return OnnxRuntimeRunner(model, options).bound_to(feeds)


def tables() -> Iterator[Table]:
    from onnxruntime_extensions import PyOp, onnx_op

    onnx_op(op_type="Doubled", inputs=[PyOp.dt_float], outputs=[PyOp.dt_float])(doubled)
    op = define_op(
        "Doubled",
        domain="benchmark",
        inputs={"x": np.float32},
        outputs={"y": np.float32},
        reference=doubled,
    )
    theirs = dataclasses.replace(op, domain=session.EXTENSIONS_DOMAIN)
    random, seconds = np.random.default_rng(0), {}
    for label, shape in SHAPES.items():
        sample = Sample(random.standard_normal(shape, np.float32))
        seconds[f"x + x on {label}"] = race(
            {
                OURS: partial(on_opwright, *sample_model(op, sample)),
                "onnxruntime-extensions": partial(on_extensions, *sample_model(theirs, sample)),
            }
        )
    yield speedups("A NumPy function as an op", seconds)

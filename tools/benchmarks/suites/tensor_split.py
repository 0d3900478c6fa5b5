"""TensorSplit against Split with constant sizes, which is the fastest standard spelling."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from opwright import pipeline
from opwright.graph.sample_models import sample_model
from opwright.models.timing import race
from opwright.ops.builtin.tensor_split.definition import TENSOR_SPLIT
from opwright.ops.record import Sample
from opwright.tools.benchmarks.contenders import on_onnxruntime, on_openvino, on_opwright
from opwright.tools.benchmarks.results import OURS, Table, speedups

# Shape, axis and number of pieces.
CASES = (
    ((4, 7), 1, 3),
    ((1, 127, 1153), -1, 3),
    ((8, 509, 2305), -1, 3),
    ((100_003, 7), 1, 3),
    ((100_003, 4), 1, 4),
    ((1021, 1021), 0, 5),
    ((3, 67, 131, 131), 1, 4),
    ((50_000_017,), 0, 7),
)


def tables() -> Iterator[Table]:
    random, seconds = np.random.default_rng(0), {}
    for shape, axis, count in CASES:
        x = random.standard_normal(shape, np.float32)
        sample = Sample(x, count, axis=axis, num_outputs=count)
        model, feeds = sample_model(TENSOR_SPLIT, sample, constants=["cuts"])
        split = pipeline.rewrite(model, verify=False).to_proto()
        seconds[f"{'x'.join(map(str, shape))} into {count} on axis {axis}"] = race(
            {
                OURS: partial(on_opwright, model, feeds),
                "onnxruntime": partial(on_onnxruntime, split, feeds),
                "OpenVINO": partial(on_openvino, split, feeds),
            }
        )
    yield speedups("TensorSplit", seconds)

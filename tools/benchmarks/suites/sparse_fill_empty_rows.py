"""SparseFillEmptyRows against its decomposition and TensorFlow, on 1,000 to 10 million entries."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import onnx.parser

from opwright import pipeline
from opwright.graph.sample_models import sample_model
from opwright.models.dtypes import Array
from opwright.models.timing import Contender, race
from opwright.ops.builtin.sparse_fill_empty_rows.definition import SPARSE_FILL_EMPTY_ROWS
from opwright.ops.record import Sample
from opwright.tools.benchmarks.contenders import THREADS, on_onnxruntime, on_opwright
from opwright.tools.benchmarks.results import OURS, Table, speedups

SIZES = (1_000, 10_000, 100_000, 1_000_000, 10_000_000)
# With the last, TensorFlow hands back its inputs without copying them.
LAYOUTS = ("sorted", "shuffled", "sorted, no empty row")
_ENTRIES_PER_ROW, _COLUMNS = 4, 1000
# The least that a call with four inputs and four outputs costs in onnxruntime.
_COPY = """<ir_version: 10, opset_import: ["": 18]>
    copy (int64[n, 2] indices, float[n] values, int64[2] dense_shape, float default_value)
    => (int64[n, 2] a, float[n] b, int64[2] c, float d)
    { a = Identity(indices)  b = Identity(values)  c = Identity(dense_shape)
      d = Identity(default_value) }"""


def _sample(count: int, layout: str) -> Sample:
    """A quarter of the rows are left empty, unless the layout says otherwise."""
    random, row_count = np.random.default_rng(0), count // _ENTRIES_PER_ROW
    used = random.permutation(row_count)[: row_count if "no empty" in layout else -row_count // 4]
    rows = np.concatenate([used, random.choice(used, count - len(used))])
    rows = random.permutation(rows) if layout == "shuffled" else np.sort(rows)
    indices = np.stack([rows, random.integers(0, _COLUMNS, count)], axis=1)
    return Sample(indices, random.random(count, np.float32), [row_count, _COLUMNS], np.float32(0))


def _on_tensorflow(feeds: dict[str, Array]) -> Callable[[], Any]:
    """The bare op on ready tensors, which costs less to call than a `tf.function`."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(THREADS)
    tensors = {name: tf.constant(data) for name, data in feeds.items()}
    return partial(tf.raw_ops.SparseFillEmptyRows, **tensors)


def _contenders(sample: Sample) -> dict[str, Contender]:
    model, feeds = sample_model(SPARSE_FILL_EMPTY_ROWS, sample, dynamic=True)
    decomposed = pipeline.rewrite(model, verify=False).to_proto()
    contenders: dict[str, Contender] = {"decomposition": partial(on_onnxruntime, decomposed, feeds)}
    if importlib.util.find_spec("tensorflow"):
        contenders["TensorFlow"] = partial(_on_tensorflow, feeds)
    results = on_opwright(model, feeds)()
    for peer in contenders.values():
        expected: Any = peer()()
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)
    contenders["plain copy"] = partial(on_onnxruntime, onnx.parser.parse_model(_COPY), feeds)
    return {OURS: partial(on_opwright, model, feeds), **contenders}


def tables() -> Iterator[Table]:
    seconds = {
        f"{count:,} entries, {layout}": race(_contenders(_sample(count, layout)))
        for layout in LAYOUTS
        for count in SIZES
    }
    yield speedups("SparseFillEmptyRows", seconds)

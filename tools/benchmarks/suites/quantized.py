"""Dynamically quantized encoders, with each contender's distance from the float model.

The environment variable CASES, a regular expression, picks cases by their labels.
"""

import os
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np

from opwright.models.dtypes import Array
from opwright.models.timing import duration, race
from opwright.tools.benchmarks import pretrained
from opwright.tools.benchmarks.contenders import on_onnxruntime, on_openvino, on_opwright
from opwright.tools.benchmarks.results import Table
from opwright.tools.benchmarks.whole_models import Entry, entries

Cases = Mapping[str, Sequence[tuple[int, int]]]

_MODELS = ("model_quantized.onnx", "model.onnx optimised-int8", "e5 uint8", "distilbert int8")
UNPADDED: Cases = dict.fromkeys(_MODELS, ((1, 32), (1, 128), (8, 128), (1, 256), (1, 512)))
PADDED: Cases = dict.fromkeys(
    ("model_quantized.onnx", "cross-encoder int8", "distilbert int8"), ((32, 128), (8, 512))
)
_STOCK = "onnxruntime"
_COLUMNS = ("`--fuse`", "without the kernels", "OpenVINO as installed")


def _measure(
    entry: Entry, feeds: Mapping[str, Array], padded: bool
) -> dict[str, tuple[float, float]]:
    """Each contender's time, and its relative RMS error on the live rows."""
    fused = entry.fused(ignore_padding=True) if padded else entry.fused()
    entrants = (
        partial(on_onnxruntime, entry.original, feeds),
        partial(on_opwright, fused, feeds),
        partial(on_onnxruntime, fused, feeds),
        partial(on_openvino, entry.original, feeds, as_installed=True),
    )
    contenders = dict(zip((_STOCK, *_COLUMNS), entrants, strict=True))
    if "optimised" in entry.form:  # OpenVINO has no QAttention
        del contenders[_COLUMNS[-1]]
    floats = pretrained.model_file(
        "model.onnx" if entry.is_published else entry.name, "torchscript"
    )
    truth = np.array(on_onnxruntime(floats, feeds)()[0])
    live = feeds["attention_mask"] > 0 if truth.ndim == 3 else ...
    errors = {
        name: np.linalg.norm((start()()[0] - truth)[live]) / np.linalg.norm(truth[live])
        for name, start in contenders.items()
    }
    seconds = race(contenders, rounds=2, seconds=0.3)
    return {name: (seconds[name], float(errors[name])) for name in contenders}


def _table(title: str, cases: Cases, padded: bool) -> Table:
    table, speeds = Table(title, ["Case", _STOCK, *_COLUMNS]), []
    for name, entry in zip(cases, entries(list(cases)), strict=True):
        for batch, length in cases[name]:
            label = f"{name}, {batch}x{length}{', padded' * padded}"
            if re.search(os.environ.get("CASES", ""), label):
                measured = _measure(entry, entry.inputs(batch, length, padded), padded)
                (stock, error), *others = measured.values()
                speeds.append([stock / seconds for seconds, _ in others])
                texts = (f"{stock / seconds:.2f}x, {error:.3f}" for seconds, error in others)
                missing = ["refuses it"] * (len(_COLUMNS) - len(others))
                table.rows.append([label, f"{duration(stock)}, {error:.3f}", *texts, *missing])
    if len(speeds) > 1:
        columns = ([each for each in column if each] for column in zip_longest(*speeds))
        means = map(statistics.geometric_mean, columns)
        table.rows.append(["**geometric mean**", "", *(f"**{mean:.2f}x**" for mean in means)])
    return table


def tables() -> Iterator[Table]:
    kinds = ("No padding", UNPADDED, False), ("With `--ignore-padding`", PADDED, True)
    for kind, cases, padded in kinds:
        title = f"{kind}: speed against onnxruntime, and distance from the float model"
        if (table := _table(title, cases, padded)).rows:
            yield table

"""Whole models against the peers at their own defaults, with each one's error beside its time.

The environment variable CASES, a regular expression, picks cases by their labels.
"""

import os
import re
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from opwright.models.dtypes import Array
from opwright.models.timing import duration, race
from opwright.tools.benchmarks.contenders import on_onnxruntime, on_openvino, on_opwright
from opwright.tools.benchmarks.results import Table
from opwright.tools.benchmarks.whole_models import Entry, entries

Cases = Mapping[str, Sequence[tuple[int, int]]]

_TEXT_SIZES = ((1, 32), (8, 128), (2, 512))
# The length is of no account for an image or a spectrogram.
_ONE = ((1, 0),)
UNPADDED: Cases = {
    "model.onnx": _TEXT_SIZES,
    "model.onnx float16": _TEXT_SIZES,
    "model.onnx optimised": _TEXT_SIZES,
    "model.onnx extended": ((8, 128),),
    "distilbert": _TEXT_SIZES,
    "vit": _ONE,
    "dinov2": _ONE,
    "dinov2 any-size": _ONE,
    "dinov2 optimised": _ONE,
    "whisper-encoder": _ONE,
    "whisper-encoder float16": _ONE,
}
PADDED: Cases = dict.fromkeys(
    ("cross-encoder", "cross-encoder optimised", "minilm-pooled", "distilbert-sst2"), ((16, 251),)
)
_STOCK = "onnxruntime"
_COLUMNS = ("`--fuse`", "`--precision 16`", "OpenVINO, float32", "OpenVINO as installed")


def _measure(entry: Entry, feeds: Mapping[str, Array]) -> tuple[float, list[tuple[float, float]]]:
    """Stock onnxruntime's time, and each column's speed against it and relative RMS error."""
    entrants = (
        partial(on_opwright, entry.fused(), feeds),
        partial(on_opwright, entry.fused(precision=16), feeds),
        partial(on_openvino, entry.original, feeds),
        partial(on_openvino, entry.original, feeds, as_installed=True),
        partial(on_onnxruntime, entry.original, feeds),
    )
    results: dict[str, Array] = {}

    def noting_the_result(name: str, start: Callable[[], Callable[[], Any]]) -> Callable[[], Any]:
        call = start()
        if name not in results:
            results[name] = np.array(call()[0], np.float64)
        return call

    named = zip((*_COLUMNS, _STOCK), entrants, strict=True)
    contenders = {name: partial(noting_the_result, name, start) for name, start in named}
    seconds, truth = race(contenders, rounds=2, seconds=0.4), results[_STOCK]
    errors = {
        name: np.linalg.norm(results[name] - truth) / np.linalg.norm(truth) for name in results
    }
    cells = [(seconds[_STOCK] / seconds[name], float(errors[name])) for name in _COLUMNS]
    return seconds[_STOCK], cells


def _table(title: str, cases: Cases, padded: bool) -> Table:
    table, measured = Table(title, ["Case", _STOCK, *_COLUMNS]), []
    for name, entry in zip(cases, entries(list(cases)), strict=True):
        for batch, length in cases[name]:
            label = f"{name}, {batch}x{length}" if length else name
            if re.search(os.environ.get("CASES", ""), label):
                stock, cells = _measure(entry, entry.inputs(batch, length, padded))
                measured.append([speed for speed, _ in cells])
                texts = (f"{speed:.2f}x, {error:.0e}" for speed, error in cells)
                table.rows.append([label, duration(stock), *texts])
    if len(measured) > 1:
        means = map(statistics.geometric_mean, zip(*measured, strict=True))
        table.rows.append(["**geometric mean**", "", *(f"**{mean:.2f}x**" for mean in means)])
    return table


def tables() -> Iterator[Table]:
    for kind, cases, padded in (("No padding", UNPADDED, False), ("Padded batches", PADDED, True)):
        table = _table(f"{kind}: speed against onnxruntime, and error", cases, padded)
        if table.rows:
            yield table

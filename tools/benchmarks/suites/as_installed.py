"""Whole models against the peers at their own defaults, with each one's error beside its time."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from opwright.models.dtypes import Array
from opwright.tools.benchmarks.contenders import on_onnxruntime, on_openvino, on_opwright
from opwright.tools.benchmarks.results import Table
from opwright.tools.benchmarks.timing import duration, race
from opwright.tools.benchmarks.whole_models import Entry, entries

_TEXT_SIZES = ((1, 32), (8, 128), (2, 512))
# The length is of no account for an image or a spectrogram.
UNPADDED = {
    "model.onnx": _TEXT_SIZES,
    "distilbert": _TEXT_SIZES,
    "vit": ((1, 0),),
    "dinov2": ((1, 0),),
    "whisper-encoder": ((1, 0),),
}
PADDED = dict.fromkeys(("cross-encoder", "minilm-pooled", "distilbert-sst2"), ((16, 251),))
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
    contenders = dict(zip((*_COLUMNS, _STOCK), entrants, strict=True))
    seconds = race(contenders, rounds=2, seconds=0.4)
    results = {name: np.array(start()()[0], np.float64) for name, start in contenders.items()}
    truth = results[_STOCK]
    errors = {
        name: np.linalg.norm(results[name] - truth) / np.linalg.norm(truth) for name in results
    }
    cells = [(seconds[_STOCK] / seconds[name], float(errors[name])) for name in _COLUMNS]
    return seconds[_STOCK], cells


def _table(title: str, cases: Mapping[str, Sequence[tuple[int, int]]], padded: bool) -> Table:
    table, measured = Table(title, ["Case", _STOCK, *_COLUMNS]), []
    for entry in entries(list(cases)):
        for batch, length in cases[entry.name]:
            stock, cells = _measure(entry, entry.inputs(batch, length, padded))
            measured.append([speed for speed, _ in cells])
            label = f"{entry.name}, {batch}x{length}" if length else entry.name
            texts = (f"{speed:.2f}x, {error:.0e}" for speed, error in cells)
            table.rows.append([label, duration(stock), *texts])
    means = map(statistics.geometric_mean, zip(*measured, strict=True))
    table.rows.append(["**geometric mean**", "", *(f"**{mean:.2f}x**" for mean in means)])
    return table


def tables() -> Iterator[Table]:
    yield _table("No padding: speed against onnxruntime, and error", UNPADDED, False)
    yield _table("Padded batches: speed against onnxruntime, and error", PADDED, True)

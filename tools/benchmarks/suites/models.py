"""Pretrained text models whose outputs hold every row, so that few rows can be skipped."""

from collections.abc import Iterator, Mapping
from functools import partial

from opwright.models.dtypes import Array
from opwright.models.timing import race
from opwright.tools.benchmarks.contenders import on_onnxruntime
from opwright.tools.benchmarks.results import OURS, Table, speedups
from opwright.tools.benchmarks.whole_models import PEERS, Entry, entries

NAMES = ("minilm", "model.onnx", "model_quantized.onnx", "distilbert", "distilgpt2", "t5")
SHORT_LENGTHS = (1, 16, 64)


def _speed_on_stock(entry: Entry, feeds: Mapping[str, Array]) -> float:
    files = entry.original, entry.fused()
    times = race({file: partial(on_onnxruntime, file, feeds) for file in files}, rounds=2)
    return times[entry.original] / times[entry.fused()]


def tables() -> Iterator[Table]:
    seconds = {}
    headings = ["Model", *(f"1x{length}" for length in SHORT_LENGTHS), "Error at 4x509"]
    short = Table("Whole models on short inputs: speed against stock onnxruntime", headings)
    headings = ["Model", "1x16", "4x509"]
    bare = Table("A fused file without the kernels: speed against the original", headings)
    for entry in entries(NAMES):
        feeds = entry.inputs(4, 509)
        seconds[entry.name] = race(entry.contenders(feeds), rounds=2)
        ratios = []
        for length in SHORT_LENGTHS:
            contenders = entry.contenders(entry.inputs(1, length, padded=False))
            times = race({name: contenders[name] for name in (OURS, "onnxruntime")})
            ratios.append(f"{times['onnxruntime'] / times[OURS]:.2f}x")
        short.rows.append([entry.name, *ratios, f"{entry.error(feeds):.0e}"])
        both = (entry.inputs(1, 16, padded=False), feeds)
        bare.rows.append([entry.name, *(f"{_speed_on_stock(entry, each):.2f}x" for each in both)])
    yield speedups("Whole models on a padded batch of 4x509", seconds, best_of=PEERS)
    yield short
    yield bare

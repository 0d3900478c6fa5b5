"""Pretrained text models whose outputs hold every row, so that only attention can be fused."""

from collections.abc import Iterator

from opwright.tools.benchmarks.results import OURS, Table, speedups
from opwright.tools.benchmarks.timing import race
from opwright.tools.benchmarks.whole_models import PEERS, entries

NAMES = ("minilm", "model.onnx", "model_quantized.onnx", "distilbert", "distilgpt2", "t5")
SHORT_LENGTHS = (1, 16, 64)


def tables() -> Iterator[Table]:
    seconds = {}
    headings = ["Model", *(f"1x{length}" for length in SHORT_LENGTHS), "Error at 4x509"]
    short = Table("Whole models on short inputs: speed against stock onnxruntime", headings)
    for entry in entries(NAMES):
        feeds = entry.inputs(4, 509)
        seconds[entry.name] = race(entry.contenders(feeds), rounds=2)
        ratios = []
        for length in SHORT_LENGTHS:
            contenders = entry.contenders(entry.inputs(1, length, padded=False))
            times = race({name: contenders[name] for name in (OURS, "onnxruntime")})
            ratios.append(f"{times['onnxruntime'] / times[OURS]:.2f}x")
        short.rows.append([entry.name, *ratios, f"{entry.error(feeds):.0e}"])
    yield speedups("Whole models on a padded batch of 4x509", seconds, best_of=PEERS)
    yield short

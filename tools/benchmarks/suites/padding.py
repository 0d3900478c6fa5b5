"""Pretrained models that drop their padded rows at the end, on batches of mixed lengths."""

from collections.abc import Iterator, Mapping
from functools import partial

from opwright.models.dtypes import Array
from opwright.models.timing import race
from opwright.tools.benchmarks.contenders import on_opwright
from opwright.tools.benchmarks.results import Table, speedups
from opwright.tools.benchmarks.whole_models import PEERS, entries

NAMES = ("cross-encoder", "minilm-pooled", "distilbert-sst2")
BATCHES_AND_LENGTHS = ((32, 128), (16, 251), (8, 512))
SORTED_BATCH = 2


def _sorted_batches(feeds: Mapping[str, Array]) -> list[dict[str, Array]]:
    """The lengths already descend, so each batch is cut to the length of its first sequence."""
    lengths = feeds["attention_mask"].sum(1)
    return [
        {
            name: data[row : row + SORTED_BATCH, : lengths[row]].copy()
            for name, data in feeds.items()
        }
        for row in range(0, len(lengths), SORTED_BATCH)
    ]


def tables() -> Iterator[Table]:
    seconds, sorted_seconds = {}, {}
    headings = ["Model", "Speed against `--skip skip-padded-rows`", "Error with padding"]
    unpadded = Table("Packing a batch of 8x256 that has no padding", headings)
    for entry in entries(NAMES):
        for batch, length in BATCHES_AND_LENGTHS:
            feeds = entry.inputs(batch, length)
            seconds[f"{entry.name}, {batch}x{length}"] = race(entry.contenders(feeds), rounds=1)
        contenders = entry.contenders(feeds, _sorted_batches(feeds))
        sorted_seconds[f"{entry.name}, {batch}x{length}"] = race(contenders, rounds=1)
        full = entry.inputs(8, 256, padded=False)
        files = (entry.fused(), entry.fused(skip=["skip-padded-rows"]))
        packed, plain = race({path: partial(on_opwright, path, full) for path in files}).values()
        unpadded.rows.append([entry.name, f"{plain / packed:.2f}x", f"{entry.error(feeds):.0e}"])
    yield speedups("Skipping padded rows", seconds, best_of=PEERS)
    title = f"Skipping padded rows, against peers on length-sorted batches of {SORTED_BATCH}"
    yield speedups(title, sorted_seconds, best_of=PEERS)
    yield unpadded

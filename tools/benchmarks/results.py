"""Tables of timings."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from opwright.models.timing import duration

OURS = "opwright"


@dataclass
class Table:
    title: str
    headings: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)

    def markdown(self) -> str:
        lines = [self.headings, ["---"] * len(self.headings), *self.rows]
        return "\n".join([f"### {self.title}", "", *(f"| {' | '.join(line)} |" for line in lines)])


def speedups(
    title: str, seconds: Mapping[str, Mapping[str, float]], best_of: Sequence[str] = ()
) -> Table:
    """Our time for each case, and each peer's as a multiple of it, with geometric means."""
    peers = [name for name in next(iter(seconds.values())) if name != OURS]
    table = Table(title, ["Case", OURS, *peers, *["fastest peer"] * bool(best_of)])
    all_ratios = []
    for case, times in seconds.items():
        ratios = [times[peer] / times[OURS] for peer in peers]
        if best_of:
            ratios.append(min(times[peer] for peer in best_of) / times[OURS])
        all_ratios.append(ratios)
        table.rows.append([case, duration(times[OURS]), *(f"{ratio:.2f}x" for ratio in ratios)])
    means = map(statistics.geometric_mean, zip(*all_ratios, strict=True))
    table.rows.append(["**geometric mean**", "", *(f"**{mean:.2f}x**" for mean in means)])
    return table

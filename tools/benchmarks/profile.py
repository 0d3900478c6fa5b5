"""Where a model's time goes, by op, from onnxruntime's own profiler."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from opwright.models.dtypes import Data
from opwright.models.runners import OnnxRuntimeRunner
from opwright.ops.body_names import without_number
from opwright.tools.benchmarks.contenders import session_options

_RUNS = 7
_CONTROL_FLOW = ("If", "Loop", "Scan")


class OpTime(NamedTuple):
    op: str
    nodes: int
    seconds: float


def time_by_op(
    model: Path, feeds: Mapping[str, Data], with_kernels: bool, threads: int
) -> list[OpTime]:
    """The ops are those that are left after onnxruntime's optimiser. The slowest comes first."""
    options = session_options(with_kernels, threads)
    with tempfile.TemporaryDirectory(prefix="opwright-") as folder:
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        runner = OnnxRuntimeRunner(model, options)
        for _ in range(_RUNS):
            runner(feeds)
        events = json.loads(Path(runner.session.end_profiling()).read_bytes())
    calls: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in events:
        # The time of a branch or a loop is counted at the nodes inside it.
        if event["cat"] == "Node" and event["args"]["op_name"] not in _CONTROL_FLOW:
            calls[without_number(event["args"]["op_name"]), event["name"]].append(event["dur"])
    by_op: dict[str, list[float]] = defaultdict(list)
    for (op, _), microseconds in calls.items():  # a node in a loop has many calls in a run
        by_op[op].append(statistics.median(microseconds) * len(microseconds) / _RUNS / 1e6)
    times = [OpTime(op, len(each), sum(each)) for op, each in by_op.items()]
    return sorted(times, key=lambda each: -each.seconds)

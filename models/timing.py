"""Timing contenders side by side."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

# Sets up, and returns what is to be timed.
Contender: TypeAlias = Callable[[], Callable[[], object]]
Key = TypeVar("Key")

_SECONDS_FOR_THREADS_TO_SLEEP = 0.05


def race(
    contenders: Mapping[Key, Contender], rounds: int = 3, seconds: float = 0.15
) -> dict[Key, float]:
    """Each one's best median over the rounds, in which they take turns.

    Only one is alive at a time, because an idle session's threads spin on the cores.
    """
    medians: dict[Key, list[float]] = {key: [] for key in contenders}
    for _ in range(rounds):
        for key, contender in contenders.items():
            medians[key].append(_median_seconds(contender(), seconds))
            gc.collect()
            time.sleep(_SECONDS_FOR_THREADS_TO_SLEEP)
    return {key: min(times) for key, times in medians.items()}


def _median_seconds(call: Callable[[], object], seconds: float) -> float:
    call()
    call()  # onnxruntime plans its memory from the first run
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"

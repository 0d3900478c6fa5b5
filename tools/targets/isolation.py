"""Running jobs that may crash or hang the process."""

import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Self, TypeVar

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

_SECONDS_PER_JOB = 60


class Worker:
    """Another process, which is replaced when it dies."""

    def __enter__(self) -> Self:
        self._pool = _new_pool()
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def run(self, work: Callable[[Job], Outcome], job: Job) -> Outcome | None:
        """None if the job killed the process or hung it."""
        try:
            return self._pool.submit(_with_alarm, work, job).result()
        except BrokenProcessPool:
            self._pool.shutdown()
            self._pool = _new_pool()
            return None


def _new_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _with_alarm(work: Callable[[Job], Outcome], job: Job) -> Outcome:
    signal.alarm(_SECONDS_PER_JOB)  # with no handler, it ends even a process stuck in native code
    try:
        return work(job)
    finally:
        signal.alarm(0)

"""Running jobs that may crash or hang the process."""

import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")

_SECONDS_PER_JOB = 60


def run_isolated(work: Callable[[Job], Outcome], jobs: Iterable[Job]) -> Iterator[Outcome | None]:
    """The outcome of each job, from another process. None if the job killed that or hung it."""
    pool = _new_pool()
    try:
        for job in jobs:
            try:
                yield pool.submit(_with_alarm, work, job).result()
            except BrokenProcessPool:
                pool.shutdown()
                pool = _new_pool()
                yield None
    finally:
        pool.shutdown()


def _new_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _with_alarm(work: Callable[[Job], Outcome], job: Job) -> Outcome:
    signal.alarm(_SECONDS_PER_JOB)  # with no handler, it ends even a process stuck in native code
    try:
        return work(job)
    finally:
        signal.alarm(0)

"""Sharing GIL-free loops between threads, safely under fork, concurrent callers and Ctrl-C."""

import itertools
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

_Result = TypeVar("_Result")

_CHUNK_SECONDS = 0.02
_WORTH_A_THREAD_SECONDS = 1.5e-4
_CHUNKS_PER_THREAD = 8


def _start_pool() -> None:
    global _pool
    # Threads start on demand, so the cap costs nothing.
    _pool = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="torchdensity")


_pool: ThreadPoolExecutor
_start_pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_pool)


def run_in_chunks(work: Callable[[int, int], object], count: int, seconds: float) -> None:
    """Call ``work(start, stop)`` over ``range(count)``, which takes one core about ``seconds``."""
    threads = min(torch.get_num_threads(), count, int(seconds / _WORTH_A_THREAD_SECONDS))
    if threads <= 1 and seconds < _CHUNK_SECONDS:
        work(0, count)
        return
    balanced = min(threads * _CHUNKS_PER_THREAD, seconds / _WORTH_A_THREAD_SECONDS)
    size = max(1, int(count / max(balanced, seconds / _CHUNK_SECONDS)))
    starts = itertools.count(0, size)
    abandoned = threading.Event()

    def drain() -> None:
        while not abandoned.is_set() and (start := next(starts)) < count:
            work(start, min(start + size, count))

    helpers: list[Future[None]] = []
    try:
        helpers.extend(_pool.submit(drain) for _ in range(threads - 1))
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    finally:
        abandoned.set()


def run_each(jobs: Sequence[Callable[[], _Result]], seconds: float | None = None) -> list[_Result]:
    """Results of independent jobs, which together take ``seconds``, or long if that is None."""
    results: dict[int, _Result] = {}

    def run(first: int, last: int) -> None:
        results.update({index: jobs[index]() for index in range(first, last)})

    run_in_chunks(run, len(jobs), len(jobs) * _CHUNK_SECONDS if seconds is None else seconds)
    return [results[index] for index in range(len(jobs))]

"""Sharing GIL-free loops between threads, safely under fork, concurrent callers and Ctrl-C."""

import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from torchdensity._runtime.upstream import openmp_team

_Result = TypeVar("_Result")

_CHUNK_SECONDS = 0.02
_WORTH_A_THREAD_SECONDS = 5e-4
_CHUNKS_PER_THREAD = 8
_SHORTEST_CHUNK_SECONDS = 1e-3
_BRIEF_JOB_SECONDS = 0.3


def _new_pool() -> ThreadPoolExecutor:
    # Threads start on demand, so the cap costs nothing.
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="torchdensity")


def _after_fork() -> None:
    global _pool, _team
    _pool, _team = _new_pool(), None


_pool, _team = _new_pool(), openmp_team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def compiled_team(useful_threads: int) -> tuple[int, int]:
    """The address at which compiled code starts torch's threads, and how many it should ask for."""
    if useful_threads < 2 or _team is None:
        return 0, 1
    return _team.address, min(useful_threads, torch.get_num_threads())


def run_in_chunks(
    work: Callable[[int, int], object], count: int, seconds: float, most_threads: int = 1024
) -> None:
    """Call ``work(start, stop)`` over ``range(count)``, which takes one core about ``seconds``."""
    if seconds < 2 * _WORTH_A_THREAD_SECONDS or count <= 1:
        work(0, count)
        return
    threads = min(
        torch.get_num_threads(), most_threads, count, int(seconds / _WORTH_A_THREAD_SECONDS)
    )
    each = max(1, min(_CHUNKS_PER_THREAD, int(seconds / threads / _SHORTEST_CHUNK_SECONDS)))
    size = -(-count // max(threads * each, int(seconds / _CHUNK_SECONDS)))
    starts = itertools.count(0, size)
    failures: list[BaseException] = []

    def drain() -> None:
        try:
            while not failures and (start := next(starts)) < count:
                work(start, min(start + size, count))
        except BaseException as error:
            failures.append(error)

    if threads > 1 and _team is not None and seconds < _BRIEF_JOB_SECONDS:
        _team.run(drain, threads)
    else:
        helpers = [_pool.submit(drain) for _ in range(threads - 1)]
        drain()
        for helper in helpers:
            if not failures and not helper.cancel():
                helper.result()
    if failures:
        raise failures[0]


def run_each(jobs: Sequence[Callable[[], _Result]], seconds: float) -> list[_Result]:
    """Results of independent jobs, which together take about ``seconds``."""
    results: dict[int, _Result] = {}

    def run(first: int, last: int) -> None:
        results.update({index: jobs[index]() for index in range(first, last)})

    run_in_chunks(run, len(jobs), seconds)
    return [results[index] for index in range(len(jobs))]

"""Timing several contenders on one job, taking turns so that they share the machine's moods."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

ROUNDS = 9
SECONDS_EACH = 2.5


class Contender(NamedTuple):
    run: Callable
    # A slow peer does this share of the job, and its time is scaled up.
    share: float = 1.0
    warm_up: bool = True


class Job(NamedTuple):
    ours: Callable
    peers: dict[str, Callable[[], Contender]]  # built on demand: a peer may not be installed
    accuracy: Callable  # result -> text
    pairs: float = 0


class Outcome(NamedTuple):
    seconds: float
    peer: str
    ratio: float
    accuracy: str


def timed(run, repeats=1):
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        result = run()
    wait()
    return (time.perf_counter() - start) / repeats, result


def race(job, chosen=None, rounds=ROUNDS):
    """Print each contender's best time and accuracy; the ratio is against the fastest peer."""
    contenders, first, accuracy = {}, {}, {}
    peers = {name: build for name, build in job.peers.items() if chosen is None or name in chosen}
    for name, build in {"torchdensity": lambda: Contender(job.ours), **peers}.items():
        try:
            contender = build()
            seconds, result = timed(contender.run)
            if contender.warm_up:
                repeats = max(1, min(200, int(0.1 / seconds)))
                seconds = min(timed(contender.run, repeats)[0], timed(contender.run)[0])
        except Exception as error:
            if name == "torchdensity":
                raise
            print(f"  {name:22} unavailable: {type(error).__name__}: {str(error)[:70]!r}")
            continue
        contenders[name], first[name], accuracy[name] = contender, seconds, job.accuracy(result)

    best = dict(first)
    for turn in range(1, rounds):
        scaled = {name: best[name] / c.share for name, c in contenders.items()}
        leader = min((scaled[name] for name in scaled if name != "torchdensity"), default=0)
        for name, contender in contenders.items():
            in_the_running = name == "torchdensity" or scaled[name] < 2 * leader
            if in_the_running and turn * first[name] < SECONDS_EACH:
                # Lets the last contender's idle threads stop spinning.
                time.sleep(0.05)
                repeats = max(1, min(200, int(0.05 / best[name])))
                best[name] = min(best[name], timed(contender.run, repeats)[0])

    best = {name: seconds / contenders[name].share for name, seconds in best.items()}
    ours = best["torchdensity"]
    for name, seconds in best.items():
        scaled = "~" if contenders[name].share < 1 else " "
        rate = f"{job.pairs / seconds:8.2e} pairs/s" if job.pairs else ""
        print(
            f"  {name:22}{scaled}{seconds * 1e3:10.3f} ms {seconds / ours:8.2f}x {rate}  {accuracy[name]}",
            flush=True,
        )
    peer = min((name for name in best if name != "torchdensity"), key=best.get, default="-")
    return Outcome(ours, peer, best.get(peer, math.nan) / ours, accuracy["torchdensity"])

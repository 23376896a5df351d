"""Scoring under torchrun. Rank 0 reads and writes, and every rank scores a part of each batch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist

from torchdensity.cli.answers import Scorer
from torchdensity.cli.cells import Array
from torchdensity.distributed.peers import Peers, RankError


def launched() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.getenv("WORLD_SIZE", "1")) > 1


class Team:
    def __init__(self, scorer: Scorer) -> None:
        self._scorer, self._peers = scorer, Peers()
        self.leads = self._peers.rank == 0
        self._scoring = False  # stays set if a batch fails, when the others no longer listen

    def share(self, points: Array) -> pa.Table:
        """On rank 0: the scorer's answer, worked out by all the ranks."""
        self._scoring = True
        answers = self._work(np.array_split(points, self._peers.size))
        self._scoring = False
        return pa.concat_tables(answers)

    def serve(self) -> None:
        """On the other ranks: score parts until rank 0 has no more."""
        while self._work(None) is not None:
            pass

    def dismiss(self) -> None:
        if self.leads and not self._scoring:
            self._work([None] * self._peers.size)

    def _work(self, parts: Sequence[Array | None] | None) -> list[pa.Table] | None:
        """Rank 0 gives a part for each rank, and gets their answers. A part of None ends the work."""
        received: list[Array | None] = [None]
        with self._peers.exchanging():
            dist.scatter_object_list(received, list(parts) if parts else None, 0)
        if (part := received[0]) is None:
            return None
        answer = self._peers.each(lambda: self._scorer(part))
        answers = [answer] * len(parts or ())
        with self._peers.exchanging():
            dist.gather_object(answer, answers or None, 0)
        return answers


@contextmanager
def team(scorer: Scorer, device: torch.device, timeout: int) -> Iterator[Team]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=timedelta(seconds=timeout)
        )
    except RuntimeError as error:
        raise ConnectionError(f"the processes could not all connect: {error}") from error
    members = Team(scorer)
    try:
        yield members
        members.dismiss()
    except RankError as error:
        raise ConnectionError(str(error)) from error
    except (OSError, ValueError):
        # The mistake is rank 0's to report; the others just stop.
        with suppress(RankError):
            members.dismiss()
        raise
    finally:
        dist.destroy_process_group()

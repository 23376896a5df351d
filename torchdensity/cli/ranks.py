"""Scoring under torchrun. Rank 0 reads and writes, and every rank scores a part of each batch."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from torchdensity.cli.models import Scorer
from torchdensity.distributed.peers import Peers, RankError


def launched() -> bool:
    return "LOCAL_RANK" in os.environ and int(os.getenv("WORLD_SIZE", "1")) > 1


class Team:
    def __init__(self, scorer: Scorer, device: torch.device) -> None:
        self._scorer, self._device, self._peers = scorer, device, Peers()
        self.leads = self._peers.rank == 0
        self._scoring = False  # stays set if a batch fails, when the others no longer listen

    def share(self, points: Tensor) -> Tensor:
        """On rank 0: the scorer's answer, worked out by all the ranks."""
        count, size = len(points), self._peers.size
        if count == 0:
            return self._scorer(points)
        # Parts must be equally long, so the last is filled up with the first row.
        padded = torch.cat([points, points[:1].expand(-count % size, -1)])
        parts = list(padded.to(self._device).chunk(size))
        self._announce([*parts[0].shape, points.element_size()])
        self._scoring = True
        answers = self._work(torch.empty_like(parts[0]), parts)
        self._scoring = False
        return torch.cat(answers)[:count].cpu()

    def serve(self) -> None:
        """On the other ranks: score parts until rank 0 has no more."""
        while (order := self._announce([0, 0, 0]))[0]:
            dtype = torch.float32 if order[2] == 4 else torch.float64
            self._work(torch.empty(order[:2], dtype=dtype, device=self._device), None)

    def dismiss(self) -> None:
        if self.leads and not self._scoring:
            self._announce([0, 0, 0])

    def _announce(self, order: list[int]) -> list[int]:
        message = torch.tensor(order, device=self._device)
        with self._peers.exchanging():
            dist.broadcast(message, 0)
            return message.tolist()

    def _work(self, part: Tensor, parts: list[Tensor] | None) -> list[Tensor]:
        with self._peers.exchanging():
            dist.scatter(part, parts, 0)
        answer = self._peers.each(lambda: self._scorer(part).to(self._device))
        answers = [torch.empty_like(answer) for _ in parts or ()]
        with self._peers.exchanging():
            dist.gather(answer, answers or None, 0)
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
    members = Team(scorer, device)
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

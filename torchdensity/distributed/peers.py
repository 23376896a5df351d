"""Collectives that turn one rank's failure into an error on every rank."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_Result = TypeVar("_Result")
_Fact = TypeVar("_Fact")


class RankError(RuntimeError):
    """Another rank failed, died or stopped answering."""


class Peers:
    """The ranks of a group, exchanging so that one's failure is an error on all the others."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        if not dist.is_initialized():
            raise ValueError("there is no process group; call torch.distributed.init_process_group")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this process")
        # Such as "cpu:gloo,cuda:nccl". Gloo takes a GPU's tensors only by way of the host.
        served = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        direct = torch.accelerator.current_accelerator(check_available=True)
        self.device = torch.device("cpu")
        if direct is not None and served.get(direct.type, "gloo") != "gloo":
            self.device = torch.device(direct.type, torch.accelerator.current_device_index())

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise RankError(
                f"rank {self.rank} lost another rank, which died or stayed silent past the "
                f"group's timeout: {error}"
            ) from error

    def facts(self, fact: _Fact) -> list[_Fact]:
        """Every rank's small Python value."""
        gathered: list[Any] = [None] * self.size
        with self.exchanging():
            dist.all_gather_object(gathered, fact, self.group)
        return gathered

    def each(self, step: Callable[[], _Result]) -> _Result:
        """Run a local step. If it raises on any rank, it raises on all, so none is left waiting."""
        try:
            result = step()
        except Exception as error:
            self.facts(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.facts("")):
            if failure:
                raise RankError(f"rank {rank} failed with {failure}")
        return result

    def agreed(self, fact: _Fact | None, what: str) -> _Fact | None:
        """The value that all ranks with an opinion share."""
        given = [(rank, other) for rank, other in enumerate(self.facts(fact)) if other is not None]
        for rank, other in given:
            if other != given[0][1]:
                raise ValueError(
                    f"{what} must be the same on every rank, but rank {given[0][0]} has "
                    f"{given[0][1]} and rank {rank} has {other}"
                )
        return given[0][1] if given else None

    def reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        values = values.to(self.device, copy=True, memory_format=torch.contiguous_format)
        with self.exchanging():
            dist.all_reduce(values, operation, self.group)
        return values

    def gather(self, values: Tensor) -> list[Tensor]:
        values = values.to(self.device).contiguous()
        gathered = [torch.empty_like(values) for _ in range(self.size)]
        with self.exchanging():
            dist.all_gather(gathered, values, self.group)
        return gathered

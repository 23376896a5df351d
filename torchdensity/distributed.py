"""Reference sets too large for one device, sharded over the ranks of a process group.

Every method is collective: all ranks call it, in the same order and with the same queries, and
all get the whole answer. Nothing here keeps gradients.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from torchdensity.bandwidth.rules import Spread, measure_spread
from torchdensity.bandwidth.selection import Request, select_bandwidth
from torchdensity.estimators.base import Estimator, NotFittedError, fitting, like_input
from torchdensity.estimators.density import DensityEstimator, sample_weights
from torchdensity.kernel_lookup import find_kernel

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
        on_gpu = dist.get_backend(group) == "nccl"
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        )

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


class _Queries(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: int  # of up to 2,048 rows: enough to catch ranks that each drew their own


class _Sharded:
    """One rank's estimator, fitted to its own rows; None where there are none."""

    local_: Any
    shard_sizes_: list[int]

    def __init__(self, estimator: Estimator, group: dist.ProcessGroup | None = None) -> None:
        self.estimator, self.group = estimator, group

    def _read_shard(self, peers: Peers, X: Any) -> tuple[Tensor | None, list[int], torch.dtype]:
        """This rank's points, every rank's row count, and the widest type among them."""
        points, facts = peers.each(
            lambda: self.estimator._training_points(X) if len(X) else (None, None)
        )
        arguments = {
            name: "a function" if callable(value) else getattr(value, "tolist", lambda v=value: v)()
            for name, value in self.estimator.get_params().items()
            if name != "progress"
        }
        peers.agreed(arguments, "the estimator's arguments")
        if peers.agreed(facts, "the columns of X") is None:
            raise ValueError("X is empty on every rank; it needs at least one row")
        shards = peers.facts((0, None) if points is None else (len(points), points.dtype))
        wide = any(dtype == torch.float64 for _, dtype in shards)
        return points, [size for size, _ in shards], torch.float64 if wide else torch.float32

    def _fresh(self, dtype: torch.dtype, **changes: Any) -> Any:
        local = type(self.estimator)(**self.estimator.get_params() | changes)
        local.to(self.estimator._placement.device if self.estimator._moved else None)
        return local.double() if dtype == torch.float64 else local

    def _read_queries(self, X: Any) -> tuple[Peers, Tensor | None, _Queries]:
        if not hasattr(self, "local_"):
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit(X) first")
        peers, local = Peers(self.group), self.local_
        query, shape = peers.each(lambda: (None, ()) if local is None else local._query_points(X))
        summary = None
        if query is not None:
            sample = query[:: max(1, len(query) // 1024)].numpy(force=True)
            summary = _Queries(shape, query.dtype, zlib.crc32(sample.tobytes()))
        common = peers.agreed(summary, "the queries")
        assert common is not None
        return peers, query, common

    def _answer(self, result: Tensor, X: Any) -> Any:
        """On the shard's device, or on the queries' where there is no shard."""
        home = X if self.local_ is None else self.local_._placement
        return like_input(result.to(home.device) if isinstance(home, Tensor) else result, X)


class ShardedKernelDensity(_Sharded):
    """A kernel density over all ranks' rows: p(x) = sum_r W_r p_r(x) / sum_r W_r.

    Args:
        estimator: an unfitted ``KernelDensity`` or ``SphericalKernelDensity`` that gives the
            arguments. The bandwidth is numeric, or "scott" or "silverman" over all the rows.
        group: the process group; by default, all ranks.
    """

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit this rank's rows, which may be none; ``y`` is ignored."""
        peers = Peers(self.group)
        arguments = peers.each(self._checked_arguments)
        points, sizes, dtype = self._read_shard(peers, X)
        weights = peers.each(
            lambda: None if points is None else sample_weights(sample_weight, points, True)
        )
        peers.agreed(None if points is None else weights is not None, "the use of sample_weight")
        own = sizes[peers.rank] if weights is None else float(weights.cpu().double().sum())
        total = math.fsum(peers.facts(own))
        if total == 0:
            raise ValueError("sample_weight is zero on every rank; at least one must be positive")
        bandwidth = arguments["bandwidth"]
        if isinstance(bandwidth, str):
            bandwidth = _rule_over_ranks(peers, arguments, points if own else None, weights, dtype)
        local = self._fresh(dtype, bandwidth=bandwidth)
        self.local_ = peers.each(lambda: local.fit(X, None, sample_weight) if own else None)
        self.shard_sizes_, self._dtype = sizes, dtype
        self._log_share = math.log(own) - math.log(total) if own else -math.inf
        self.bandwidth_ = torch.as_tensor(bandwidth, dtype=dtype).detach().clone()
        return self

    def _checked_arguments(self) -> dict[str, Any]:
        estimator = self.estimator
        arguments = estimator.get_params() if isinstance(estimator, DensityEstimator) else {}
        if "bandwidth" not in arguments:
            raise TypeError(f"estimator must be a kernel density, got {type(estimator).__name__}")
        for name in ("adaptive", "trainable"):
            if arguments.get(name):
                raise ValueError(f"{name}=True cannot be sharded; give a fixed bandwidth")
        rule = arguments["bandwidth"]
        flat_space = "kernel" in arguments and arguments.get("period") is None
        if isinstance(rule, str) and not (flat_space and rule in ("scott", "silverman")):
            raise ValueError(
                f"bandwidth {rule!r} needs all these rows in one process; "
                "fit a subsample, and give its bandwidth_ to every rank"
            )
        return arguments

    @torch.no_grad()
    def score_samples(self, X: Any) -> Any:
        """Log densities, (..., D) -> (...); NumPy unless ``X`` is a tensor."""
        peers, query, common = self._read_queries(X)
        part = peers.each(
            lambda: torch.full(common.shape, -math.inf) if query is None else self.local_(X)
        )
        part = part.to(peers.device).double() + self._log_share
        top = peers.reduce(part.masked_fill(part.isnan(), -math.inf), dist.ReduceOp.MAX)
        top = top.nan_to_num(neginf=0.0)
        result = top + peers.reduce((part - top).exp()).log()
        return self._answer(result.to(torch.promote_types(common.dtype, self._dtype)), X)


def _rule_over_ranks(
    peers: Peers,
    arguments: dict[str, Any],
    points: Tensor | None,
    weights: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    kind = arguments["bandwidth_type"]
    own = peers.each(
        lambda: None if points is None else measure_spread(points, weights, kind == "full")
    )
    shards = [s for s in peers.facts(None if own is None else [t.cpu() for t in own]) if s]
    origins, weight, squared, means, scatters = map(torch.stack, zip(*shards, strict=True))
    means = means + (origins - origins[0])
    mean = weight @ means / weight.sum()
    gaps = means - mean
    between = (gaps.mT * weight) @ gaps if kind == "full" else weight @ gaps.square()
    spread = Spread(origins[0], weight.sum(), squared.sum(), mean, scatters.sum(0) + between)
    # A one-row request whose moments are all known already, so that the rule is the usual one.
    kernel = find_kernel(arguments["kernel"])
    request = Request(arguments["bandwidth"], kind, kernel, origins[:1].to(dtype))
    return select_bandwidth(request, (spread, 1)).bandwidth

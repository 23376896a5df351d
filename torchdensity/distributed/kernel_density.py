"""A kernel density whose rows are spread over ranks."""

import functools
import math
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from torchdensity._kernels.lookup import find_kernel
from torchdensity._selection.rules import measure_spread, merge_spreads, warn_if_degenerate
from torchdensity._selection.selection import Request, select_bandwidth
from torchdensity.distributed.peers import Peers
from torchdensity.distributed.shards import Sharded, common_queries
from torchdensity.estimators.base import fitting, like_input
from torchdensity.estimators.density import DensityEstimator, sample_weights


class ShardedKernelDensity(Sharded):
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
        points, sizes, dtype, _ = self._read_shard(peers, X)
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
        local = self._fresh(bandwidth=bandwidth)
        local = local.double() if dtype == torch.float64 else local
        self._local = peers.each(lambda: local.fit(X, None, sample_weight) if own else None)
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
        peers = self._fitted_peers()
        local = self._local
        common = common_queries(peers, local, X)
        part = peers.each(
            lambda: torch.full(common.shape, -math.inf) if local is None else local(X)
        )
        home = X.device if local is None and isinstance(X, Tensor) else part.device
        part = part.to(peers.device).double() + self._log_share
        top = peers.reduce(part.masked_fill(part.isnan(), -math.inf), dist.ReduceOp.MAX)
        top = top.nan_to_num(neginf=0.0)
        result = top + peers.reduce((part - top).exp()).log()
        return like_input(result.to(home, torch.promote_types(common.dtype, self._dtype)), X)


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
    on_host = own and own._replace(
        origin=own.origin.cpu(), mean=own.mean.cpu(), scatter=own.scatter.cpu()
    )
    spread = functools.reduce(merge_spreads, filter(None, peers.facts(on_host)))
    # A one-row request whose moments are all known already, so that the rule is the usual one.
    kernel = find_kernel(arguments["kernel"])
    request = Request(arguments["bandwidth"], kind, kernel, spread.origin[None].to(dtype))
    chosen = select_bandwidth(request, (spread, 1))
    warn_if_degenerate(chosen.degenerate_axes)
    return chosen.bandwidth

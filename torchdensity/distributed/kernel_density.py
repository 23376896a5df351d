"""A kernel density whose rows are spread over ranks."""

import functools
import math
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from torchdensity._kernels.lookup import find_kernel
from torchdensity._model.parts import Parts
from torchdensity._runtime.arguments import as_generator
from torchdensity._runtime.tensors import cast
from torchdensity._selection.request import Request
from torchdensity._selection.rules import measure_spread, merge_spreads, warn_if_degenerate
from torchdensity._selection.selection import RULES, select_bandwidth
from torchdensity.distributed.choosing import draw_sample, fit_share, kept_share, masses_of
from torchdensity.distributed.peers import Peers
from torchdensity.distributed.shards import Sharded, common_queries
from torchdensity.estimators.base import fitting, like_input
from torchdensity.estimators.kernel_choice import is_auto
from torchdensity.estimators.kernel_fitting import KernelEstimator
from torchdensity.estimators.kernel_rows import Rows, read_rows


class ShardedKernelDensity(Sharded):
    """A kernel density over all ranks' rows: p(x) = sum_r W_r p_r(x) / sum_r W_r.

    Under "auto" the ranks share a seeded sample of about 20,000 rows, and choose on that. Each then
    keeps only its own rows' kernels.

    Args:
        estimator: an unfitted ``KernelDensity`` or ``SphericalKernelDensity`` that gives the
            arguments. The bandwidth is "auto", numeric, or "scott" or "silverman" over all the rows.
        group: the process group; by default, all ranks.
    """

    bandwidth_: Tensor

    @fitting
    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        counts: Any = None,
        groups: Any = None,
    ) -> Self:
        """Fit this rank's rows, which may be none; ``y`` is ignored. A group may span ranks."""
        peers = Peers(self.group)
        arguments = peers.each(self._checked_arguments)
        points, sizes, dtype, facts = self._read_shard(peers, X)

        def read(points: Tensor) -> Rows:
            return read_rows(cast(points, dtype), sample_weight, None, counts, groups, False)

        rows = peers.each(lambda: None if points is None else read(points))
        peers.agreed(
            rows and [c is None for c in rows], "the use of sample_weight, counts and groups"
        )
        own = 0.0 if rows is None else float(masses_of(rows).sum())
        if (total := math.fsum(peers.facts(own))) == 0:
            raise ValueError("sample_weight is zero on every rank; at least one must be positive")
        rows, bandwidth = rows if own else None, arguments["bandwidth"]
        if is_auto(bandwidth):
            seed = peers.facts(_seed(arguments["random_state"]))[0]
            sample = draw_sample(peers, rows, total, sum(sizes), seed)
            local = self._fresh(random_state=seed)
            own = peers.each(
                lambda: fit_share(local, rows, facts, sample, peers.rank) if rows else 0
            )
        else:
            if facts["_categories"] is not None:
                raise ValueError('categorical columns can be sharded only under bandwidth="auto"')
            if _is_rule(bandwidth):
                bandwidth = _rule_over_ranks(peers, arguments, rows, dtype)
            local = self._fresh(bandwidth=bandwidth)
            own *= peers.each(lambda: _fit_given(local, rows.copied(None), facts) if rows else 0)
        fitted = peers.facts((own, local.bandwidth_.cpu() if own else None))
        self._local, self.shard_sizes_, self._dtype = local if own else None, sizes, dtype
        self._log_share = (
            math.log(own) - math.log(math.fsum(w for w, _ in fitted)) if own else -math.inf
        )
        self.bandwidth_ = next(width for _, width in fitted if width is not None)
        return self

    def _checked_arguments(self) -> dict[str, Any]:
        if not isinstance(estimator := self.estimator, KernelEstimator):
            raise TypeError(f"estimator must be a kernel density, got {type(estimator).__name__}")
        arguments = estimator.get_params()
        rule = arguments["bandwidth"]
        for name in ("trainable", "max_rows", *(() if is_auto(rule) else ("adaptive", "warp"))):
            if arguments.get(name):
                cure = '; use bandwidth="auto"' if name in ("adaptive", "warp") else ""
                raise ValueError(f"{name}={arguments[name]} cannot be sharded{cure}")
        flat_space = "kernel" in arguments and arguments.get("period") is None
        if _is_rule(rule) and not (flat_space and rule in ("scott", "silverman")):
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


def _is_rule(bandwidth: Any) -> bool:
    return isinstance(bandwidth, str) and bandwidth in RULES


def _seed(random_state: Any) -> int:
    if isinstance(random_state, int):
        return random_state
    generator = as_generator(random_state, torch.device("cpu"))
    return torch.Generator().seed() if generator is None else generator.initial_seed()


def _fit_given(model: KernelEstimator, rows: Rows, facts: dict[str, Any]) -> float:
    """Returns the share of the kernels that walls leave, by which the model has divided."""
    model._choose(*model._asked(rows, len(rows.data), facts))
    return 1.0 if model._parts is None else kept_share(Parts.from_state(model._parts))


def _rule_over_ranks(
    peers: Peers, arguments: dict[str, Any], rows: Rows | None, dtype: torch.dtype
) -> Tensor:
    kind = arguments["bandwidth_type"]
    own = peers.each(
        lambda: rows and measure_spread(rows.data, rows.weights, kind == "full", None, rows.counts)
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

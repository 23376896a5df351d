"""Clustering by the modes of a kernel density."""

import dataclasses
import math
import warnings
from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._kernels.lookup import KernelLike, find_kernel
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.folded import check_supported
from torchdensity._model.making import make_mixture
from torchdensity._model.mixture import Mixture
from torchdensity._model.space import read_space
from torchdensity._runtime.arguments import check_choice, check_count
from torchdensity._runtime.progress import ConvergenceWarning
from torchdensity._runtime.tensors import as_float_tensor, check_points
from torchdensity._selection.rules import warn_if_degenerate
from torchdensity._selection.selection import Request, kernel_ratio, select_bandwidth
from torchdensity.estimators.base import Estimator, fitting, like_input
from torchdensity.estimators.density import sample_weights
from torchdensity.estimators.kernel_density import KernelDensity
from torchdensity.modes.cells import bin_seeds
from torchdensity.modes.climbing import climb
from torchdensity.modes.search import Landscape, Modes, Reached
from torchdensity.modes.steps import climbable_kernel
from torchdensity.modes.sweep import clustering_factor, follow_modes

_AUTO_ROWS = 10_000


def _landscape(request: Request, bandwidth: Tensor, limit: int) -> Landscape:
    width = Bandwidth.of(bandwidth)

    def build(dtype: torch.dtype, rtol: float | None) -> Mixture:
        weights = None if request.weights is None else request.weights[None].to(width.factor.dtype)
        data = request.data[None].to(dtype)
        return make_mixture(
            data, width, request.kernel.name, weights, request.space, rtol, True, True
        )

    return Landscape(build, request.data.dtype, limit, request.progress)


def _resolved(request: Request) -> Tensor:
    chosen = select_bandwidth(request)
    warn_if_degenerate(chosen.degenerate_axes)
    return chosen.bandwidth


def _masses(request: Request) -> Tensor:
    return torch.ones_like(request.data[:, 0]) if request.weights is None else request.weights


def _automatic_bandwidth(request: Request, limit: int) -> Tensor:
    rows = (_masses(request) > 0).nonzero()[:, 0]
    rows = rows[
        torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")[
            :_AUTO_ROWS
        ]
    ]
    weights = None if request.weights is None else request.weights[rows]
    sample = dataclasses.replace(
        request,
        bandwidth="loo",
        kernel=GAUSSIAN,
        data=request.data[rows],
        weights=weights,
        progress=False,
    )
    base = _resolved(sample)
    power = 2 if base.ndim == 2 else 1
    factor = clustering_factor(
        lambda f: _landscape(sample, base * f**power, limit), sample.data, _masses(sample)
    )
    chosen = (
        base * factor**power * kernel_ratio(request.kernel, request.data.shape[1], base.ndim == 2)
    )
    return chosen.to(request.data.dtype).to(base.dtype)


class MeanShift(Estimator):
    """Every seed climbs the kernel density; the modes they reach are the clusters, strongest first.

    Args:
        bandwidth: "auto", anything KernelDensity takes, or a KernelDensity whose bandwidth to use.
        kernel: "gaussian", another smooth kernel, or "flat", the plain window mean.
        assign: "basin" labels a point by the mode it climbs to, "nearest" by the closest mode.
        seeds: where to start; by default every row, or a lattice with ``bin_seeding``.
        min_bin_freq: with ``bin_seeding``, the fewest rows that earn a seed.
        cluster_all: if False, a point more than one bandwidth from every mode is labelled -1.
        max_iter: steps for each seed. Those still moving then are counted, and are not modes.

    >>> MeanShift().fit([0, 1, 2, 10, 11, 12]).labels_.tolist()
    [1, 1, 1, 0, 0, 0]
    """

    _estimator_kind = "clusterer"
    _tensors = (
        "data_",
        "weights_",
        "_bandwidth",
        "_centres",
        "_anchors",
        "_anchor_labels",
        "_labels",
    )
    _facts = (
        "_kernel",
        "_by_basin",
        "_tensor_input",
        "bounds_",
        "period_",
        "n_iter_",
        "n_unconverged_",
    )

    bandwidth: Any
    kernel: KernelLike
    assign: str
    seeds: Any
    bin_seeding: bool
    min_bin_freq: int
    cluster_all: bool
    max_iter: int
    bandwidth_type: str | None
    bounds: Any
    period: Any
    progress: bool

    data_: Tensor
    weights_: Tensor | None
    bounds_: Any
    period_: Any
    n_iter_: int
    n_unconverged_: int
    _bandwidth: Tensor
    _centres: Tensor
    _anchors: Tensor
    _anchor_labels: Tensor
    _labels: Tensor
    _kernel: KernelLike

    def __init__(
        self,
        bandwidth: Any = "auto",
        kernel: KernelLike = "gaussian",
        assign: str = "basin",
        seeds: Any = None,
        bin_seeding: bool = False,
        min_bin_freq: int = 1,
        cluster_all: bool = True,
        max_iter: int = 2000,
        bandwidth_type: str | None = None,
        bounds: Any = None,
        period: Any = None,
        progress: bool = False,
    ) -> None:
        super().__init__(
            bandwidth=bandwidth,
            kernel=kernel,
            assign=assign,
            seeds=seeds,
            bin_seeding=bin_seeding,
            min_bin_freq=min_bin_freq,
            cluster_all=cluster_all,
            max_iter=max_iter,
            bandwidth_type=bandwidth_type,
            bounds=bounds,
            period=period,
            progress=progress,
        )

    def _request(self, data: Tensor, sample_weight: Any, bandwidth: Any) -> Request:
        check_count(self.max_iter, "max_iter")
        kernel, bounds, period = (
            find_kernel(climbable_kernel(self.kernel)),
            self.bounds,
            self.period,
        )
        weights = sample_weights(sample_weight, data)
        if isinstance(kde := bandwidth, KernelDensity):
            # scikit-learn's clone hands on an unfitted copy.
            kde = (
                kde
                if kde.__sklearn_is_fitted__()
                else KernelDensity(**kde.get_params()).fit(data, sample_weight=weights)
            )
            if kde.scales_ is not None:
                raise ValueError("bandwidth: mean shift does not support per-point scales")
            ratios = [
                kernel_ratio(k, data.shape[1], kde.bandwidth_.ndim == 2)
                for k in (kernel, find_kernel(kde._kernel))
            ]
            bandwidth = kde.bandwidth_.detach() * (ratios[0] / ratios[1])
            bounds, period = (
                kde.bounds_ if bounds is None else bounds,
                kde.period_ if period is None else period,
            )
        space = read_space(bounds, period, data.shape[1])
        request = Request(
            bandwidth,
            self.bandwidth_type,
            kernel,
            data,
            weights,
            progress=self.progress,
            space=space,
        )
        if space.axes:
            if request.wants_matrix:
                raise ValueError(
                    "mean shift with bounds or a period needs a scalar or diagonal bandwidth"
                )
            check_supported(space, kernel, False, data)
        return request

    def _saved_parameters(self) -> dict[str, Any]:
        parameters = super()._saved_parameters()
        if isinstance(self.bandwidth, KernelDensity):
            parameters |= {
                "bandwidth": self.bandwidth_,
                "bounds": self.bounds_,
                "period": self.period_,
            }
        if self._feature_names and hasattr(self.seeds, "columns"):
            parameters["seeds"] = self.seeds[self._feature_names]
        return parameters

    def _seeds(self, landscape: Landscape, request: Request, names: Any) -> Tensor | None:
        """None if the seeds are just the data."""
        data = request.data
        if self.seeds is not None:
            seeds = as_float_tensor(
                self.seeds[names] if names and hasattr(self.seeds, "columns") else self.seeds,
                "seeds",
                data.device,
            )
            seeds = seeds[:, None] if seeds.ndim == 1 and data.shape[1] == 1 else seeds
            if seeds.ndim != 2 or seeds.shape[1] != data.shape[1] or not len(seeds):
                raise ValueError(
                    f"seeds must have shape (S, {data.shape[1]}), got {tuple(seeds.shape)}"
                )
            check_points(seeds, "seeds")
            return landscape.mixture.fold(seeds.detach().to(data.dtype))
        if self.bin_seeding:
            return bin_seeds(landscape.mixture, check_count(self.min_bin_freq, "min_bin_freq"))
        return None

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the modes and label every row; ``y`` is ignored."""
        check_choice(self.assign, ("basin", "nearest"), "assign")
        data, facts = self._training_points(X)
        request = self._request(
            data.clone(memory_format=torch.contiguous_format), sample_weight, self.bandwidth
        )
        automatic = isinstance(request.bandwidth, str) and request.bandwidth == "auto"
        bandwidth = (
            _automatic_bandwidth(request, self.max_iter) if automatic else _resolved(request)
        )
        landscape, data = _landscape(request, bandwidth, self.max_iter), request.data
        seeds = self._seeds(landscape, request, facts["_feature_names"])
        reached = landscape.land(data) if seeds is None else landscape.climb(seeds)
        modes = landscape.merge(reached)
        if not len(modes.centres) and not reached.unsettled:
            raise ValueError(
                "no seed is within reach of the data; widen the bandwidth, or change seeds or min_bin_freq"
            )
        by_basin = self.assign == "basin"
        climbs = [reached, landscape.land(data)] if by_basin and seeds is not None else [reached]
        labels = landscape.label(modes, data, climbs[-1] if by_basin else None, self.cluster_all)
        self._commit(
            data.device,
            data_=data,
            weights_=None if request.weights is None else request.weights.clone(),
            _bandwidth=bandwidth,
            _centres=modes.centres.to(data.dtype),
            _anchors=modes.anchors,
            _anchor_labels=modes.anchor_labels,
            _labels=labels,
            _kernel=self.kernel,
            _by_basin=by_basin,
            _tensor_input=isinstance(X, Tensor),
            n_iter_=reached.stops.iterations,
            n_unconverged_=self._count_unsettled(climbs),
            **request.space.facts,
            **facts,
        )
        return self

    def _like_training_data(self, name: str) -> Any:
        self._require_fitted()
        return like_input(self.__dict__[name], self.data_ if self._tensor_input else None)

    @property
    def cluster_centers_(self) -> Any:
        """(K, D) modes, strongest first; NumPy unless ``fit`` was given a tensor."""
        return self._like_training_data("_centres")

    @property
    def labels_(self) -> Any:
        """Each training row's cluster; NumPy unless ``fit`` was given a tensor."""
        return self._like_training_data("_labels")

    @property
    def converged_(self) -> bool:
        return self.n_unconverged_ == 0

    @property
    def bandwidth_(self) -> Tensor:
        self._require_fitted()
        return self._bandwidth.to(self.data_.dtype, copy=True)

    def _prepare(self, X: Any) -> tuple[Landscape, Tensor, tuple[int, ...]]:
        query, shape = self._query_points(X)
        check_points(query, "X")
        dtype = torch.promote_types(query.dtype, self.data_.dtype)

        def build(_: bool) -> Landscape:
            kernel, space = (
                find_kernel(climbable_kernel(self._kernel)),
                read_space(self.bounds_, self.period_, query.shape[1]),
            )
            request = Request(None, None, kernel, self.data_.to(dtype), self.weights_, space=space)
            return _landscape(request, self._bandwidth, self.max_iter)

        landscape = self._cached((dtype, self.max_iter), build)
        return landscape, landscape.mixture.fold(query.detach().to(dtype)), shape

    @torch.no_grad()
    def _assign(self, X: Any) -> tuple[Tensor, torch.dtype]:
        landscape, query, shape = self._prepare(X)
        reached = landscape.land(query) if self._by_basin else None
        self._count_unsettled([] if reached is None else [reached])
        modes = Modes(self._centres, self._anchors, self._anchor_labels)
        return landscape.label(modes, query, reached, self.cluster_all).reshape(shape), query.dtype

    def forward(self, X: Any) -> Tensor:
        """Each query's mode, (..., D) -> (..., D); NaN where the label is -1. Not differentiable."""
        labels, dtype = self._assign(X)
        centres = torch.nn.functional.pad(self._centres.to(dtype), (0, 0, 0, 1), value=math.nan)
        return centres[labels, 0] if self._flat else centres[labels]

    def predict(self, X: Any) -> Any:
        """Cluster numbers, assigned as in ``fit``; NumPy unless ``X`` is a tensor."""
        return like_input(self._assign(X)[0], X)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        return self.fit(X, y, sample_weight).labels_

    @torch.no_grad()
    def trajectories(self, X: Any) -> Tensor:
        """The path of each point, (steps + 1, M, D); one that has stopped stays where it is."""
        landscape, query, _ = self._prepare(X)
        path = [query]
        climb(landscape.mixture, query, self.max_iter, lambda ends, _: path.append(ends.clone()))
        return torch.stack(path)

    @fitting
    def sweep(self, X: Any, bandwidths: Any, sample_weight: Any = None) -> list[Tensor]:
        """The modes (K, D) at each bandwidth. From narrow to wide, each starts from the last one's."""
        data, facts = self._training_points(X)
        requests = [self._request(data, sample_weight, bandwidth) for bandwidth in bandwidths]
        widths = [_resolved(request) for request in requests]
        order = sorted(
            range(len(widths)), key=lambda i: float(Bandwidth.of(widths[i]).factor.square().mean())
        )
        if not order:
            return []
        seeds = self._seeds(
            _landscape(requests[0], widths[order[0]], self.max_iter),
            requests[0],
            facts["_feature_names"],
        )
        seeds = data if seeds is None else seeds
        landscapes = (_landscape(requests[i], widths[i], self.max_iter) for i in order)
        found = list(follow_modes(landscapes, seeds, torch.ones_like(seeds[:, 0])))
        self._count_unsettled([reached for *_, reached in found])
        return [found[order.index(i)][0] for i in range(len(order))]

    def _count_unsettled(self, climbs: list[Reached]) -> int:
        if count := sum(reached.unsettled for reached in climbs):
            message = (
                f"{count} seeds were still moving after max_iter={self.max_iter} steps, "
                "and are not modes; raise max_iter"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return count

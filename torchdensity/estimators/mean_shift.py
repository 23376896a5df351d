"""Clustering by the modes of a kernel density."""

import math
import warnings
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchdensity._kernels.lookup import KernelLike, find_kernel
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.space import SPHERE, read_space
from torchdensity._model.sphere import to_degrees
from torchdensity._runtime.arguments import check_choice, check_count
from torchdensity._runtime.progress import ConvergenceWarning
from torchdensity._runtime.tables import by_label, per_column
from torchdensity._runtime.tensors import as_float_tensor, cast
from torchdensity.estimators.base import column_labels, fitting, like_input
from torchdensity.estimators.kernel_base import KernelModel
from torchdensity.estimators.mean_shift_base import MeanShiftBase
from torchdensity.modes.choosing import choose_bandwidth, landscape_of, resolved_bandwidth
from torchdensity.modes.climbing import climb
from torchdensity.modes.clustering import Options, assign, find_clusters
from torchdensity.modes.landscape import Landscape, climbable_kernel
from torchdensity.modes.merging import Modes
from torchdensity.modes.sweep import follow_modes


class MeanShift(MeanShiftBase):
    """Every row climbs the kernel density; the modes they reach are the clusters, strongest first.

    scikit-learn's ``MeanShift(bandwidth=h)`` is ``MeanShift(h, kernel="flat", assign="nearest")``.
    Here ``MeanShift(h)`` has a Gaussian kernel of deviation h, which is as wide as a flat window of
    radius h sqrt(D + 4). A step goes from x to sum_n w_n k(x, x_n) x_n / sum_n w_n k(x, x_n).

    Args:
        bandwidth: "auto" (or None), a number, a vector, a matrix, a rule such as "loo", or a kernel
            density, which lends its ``bandwidth_``, bounds and periods.
        kernel: "gaussian", another smooth kernel, or "flat", the plain window mean.
        assign: "basin" labels a point by the mode it climbs to, "nearest" by the closest mode.
        seeds: where to start; by default every row, or a lattice with ``bin_seeding``.
        min_bin_freq: with ``bin_seeding``, the fewest rows that earn a seed.
        cluster_all: if False, a point more than one bandwidth from every mode is labelled -1.
        max_iter: steps for each seed. Those still moving then are counted, and are not modes.
        min_cluster_size: a mode of fewer rows joins a larger cluster, or gives its rows -1 without
            ``cluster_all``. None is up to 8 under "auto", and otherwise 1.
        merge_shallow: join clusters that no real valley separates. None does so under "auto".
        share_paths: if False, every seed climbs all the way, even among thousands.
        spherical: rows are directions, and the bandwidth is an angle in radians.
        degrees: rows are places on the sphere, as (latitude, longitude) in degrees.

    >>> MeanShift().fit([0, 1, 2, 10, 11, 12]).labels_.tolist()
    [1, 1, 1, 0, 0, 0]
    """

    _estimator_kind = "clusterer"
    _tensors = (
        "data_", "weights_", "_bandwidth", "_centres", "_anchors", "_anchor_labels", "_labels",
    )  # fmt: skip
    _facts = (
        "_kernel", "_by_basin", "_tensor_input", "_spherical", "_in_degrees",
        "bounds_", "period_", "n_iter_", "n_unconverged_",
    )  # fmt: skip
    _rounded = ("data_", "_centres")
    _if_absent: ClassVar[dict[str, Any]] = {"_spherical": False, "_in_degrees": False}

    assign: str
    cluster_all: bool
    min_cluster_size: int | None
    merge_shallow: bool | None
    share_paths: bool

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
    _by_basin: bool
    _spherical: bool
    _in_degrees: bool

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
        *,
        min_cluster_size: int | None = None,
        merge_shallow: bool | None = None,
        share_paths: bool = True,
        spherical: bool = False,
        degrees: bool = False,
        **ignored: Any,
    ) -> None:
        super().__init__(
            ignored, bandwidth=bandwidth, kernel=kernel, assign=assign, seeds=seeds,
            bin_seeding=bin_seeding, min_bin_freq=min_bin_freq, cluster_all=cluster_all,
            max_iter=max_iter, bandwidth_type=bandwidth_type, bounds=bounds, period=period,
            progress=progress, min_cluster_size=min_cluster_size, merge_shallow=merge_shallow,
            share_paths=share_paths, spherical=spherical, degrees=degrees,
        )  # fmt: skip

    def _saved_parameters(self) -> dict[str, Any]:
        parameters = super()._saved_parameters()
        if isinstance(self.bandwidth, KernelModel):
            parameters |= {"bandwidth": self.bandwidth_, "spherical": self._spherical}
            parameters |= {
                "bounds": self.bounds_,
                "period": self.period_,
                "degrees": self._in_degrees,
            }
        for name, match in (("seeds", by_label), ("bandwidth", per_column)):
            ordered = match(parameters[name], column_labels(vars(self)), name)
            if ordered is not parameters[name]:
                parameters[name] = as_float_tensor(ordered, name)
        return parameters

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the clusters and label every row; ``y`` is ignored."""
        check_choice(self.assign, ("basin", "nearest"), "assign")
        least = self.min_cluster_size
        least = least if least is None else check_count(least, "min_cluster_size")
        data, facts = self._rows(X)
        request = self._request(X, data, facts, sample_weight, self.bandwidth)
        if isinstance(request.bandwidth, str) and request.bandwidth == "auto":
            bandwidth, as_found = choose_bandwidth(request, self.max_iter)
        else:
            bandwidth, as_found = resolved_bandwidth(request), True
        options = Options(
            self.assign == "basin", self.cluster_all, self.share_paths, self.progress,
            least or (1 if as_found else None),
            not as_found if self.merge_shallow is None else self.merge_shallow,
        )  # fmt: skip
        landscape = landscape_of(request, bandwidth, self.max_iter)
        found = find_clusters(landscape, self._seeds(landscape, facts), options)
        self._commit(
            data.device,
            data_=data,
            weights_=None if request.weights is None else request.weights.clone(),
            _bandwidth=bandwidth,
            _centres=cast(self._as_given(found.modes.centres, facts["_in_degrees"]), data.dtype),
            _anchors=found.modes.anchors,
            _anchor_labels=found.modes.anchor_labels,
            _labels=found.labels,
            _kernel=self.kernel,
            _by_basin=options.by_basin,
            _tensor_input=isinstance(X, Tensor),
            n_iter_=found.iterations,
            n_unconverged_=self._warn_of(found.unsettled),
            **request.space.facts,
            **facts,
        )
        return self

    @staticmethod
    def _as_given(points: Tensor, degrees: bool) -> Tensor:
        return to_degrees(points) if degrees else points

    def _like_training_data(self, name: str) -> Any:
        self._require_fitted()
        return like_input(self.__dict__[name], self.data_ if self._tensor_input else None)

    @property
    def cluster_centers_(self) -> Any:
        """(K, D): each cluster's highest mode, strongest first; NumPy unless ``fit`` had a tensor."""
        return self._like_training_data("_centres")

    @property
    def labels_(self) -> Any:
        """Each training row's cluster; NumPy unless ``fit`` was given a tensor."""
        return self._like_training_data("_labels")

    @property
    def _degrees(self) -> bool:
        """As on SphericalKernelDensity, and absent off the sphere."""
        if not self._spherical:
            raise AttributeError("_degrees")
        return self._in_degrees

    @property
    def converged_(self) -> bool:
        self._require_fitted()
        return self.n_unconverged_ == 0

    @property
    def bandwidth_(self) -> Tensor:
        """In data units: (), (D,) or (D, D)."""
        self._require_fitted()
        return self._bandwidth.to(torch.promote_types(self.data_.dtype, torch.float32), copy=True)

    def _prepare(self, X: Any) -> tuple[Landscape, Tensor, tuple[int, ...]]:
        query, shape = self._query_points(X)
        dtype = torch.promote_types(query.dtype, self.data_.dtype)

        def build(_: bool) -> Landscape:
            kernel, width = (
                find_kernel(climbable_kernel(self._kernel)),
                Bandwidth.of(self._bandwidth),
            )
            axes = self.bounds_, self.period_, self.n_features_in_
            space = SPHERE if self._spherical else read_space(*axes)
            return Landscape(
                self.data_.to(dtype), width, kernel, self.weights_, space, self.max_iter
            )

        landscape = self._cached(dtype, build)
        query = self._onto(landscape, query.detach().to(dtype), self._in_degrees, "X")
        return landscape, query.to(dtype), shape

    @torch.no_grad()
    def _assign(self, X: Any) -> tuple[Tensor, torch.dtype]:
        landscape, query, shape = self._prepare(X)
        modes = Modes(self._centres, self._anchors, self._anchor_labels)
        options = Options(self._by_basin, self.cluster_all, self.share_paths, self.progress)
        labels, unsettled = assign(landscape, modes, query, options)
        self._warn_of(unsettled)
        return labels.reshape(shape), query.dtype

    def _answer_shape(self) -> tuple[int, ...]:
        return () if self._flat else (self.n_features_in_,)

    def forward(self, X: Any) -> Tensor:
        """Each query's cluster centre, (..., D) -> (..., D); NaN for label -1. Not differentiable."""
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
        climb(landscape, query, self.max_iter, path=path)
        return self._as_given(torch.stack(path), self._in_degrees)

    @fitting
    def sweep(self, X: Any, bandwidths: Any, sample_weight: Any = None) -> list[Tensor]:
        """All modes (K, D) at each bandwidth. From narrow to wide, each starts from the last one's."""
        data, facts = self._rows(X)
        requests = [self._request(X, data, facts, sample_weight, width) for width in bandwidths]
        given = [landscape_of(r, resolved_bandwidth(r), self.max_iter) for r in requests]
        sizes = [float(each.bandwidth.widths(data.shape[1]).norm()) for each in given]
        order = sorted(range(len(given)), key=sizes.__getitem__)
        if not order:
            return []
        seeds = self._seeds(given[order[0]], facts)
        # Copies, so that each lets go of its sorted data when it has been climbed.
        landscapes = (given[i].with_bandwidth(given[i].bandwidth) for i in order)
        steps = follow_modes(landscapes, data if seeds is None else seeds, self.share_paths)
        found = [(modes.centres.to(data.dtype), reached.unsettled) for modes, _, reached in steps]
        self._warn_of(sum(count for _, count in found))
        return [
            self._as_given(found[order.index(i)][0], facts["_in_degrees"])
            for i in range(len(order))
        ]

    def _warn_of(self, unsettled: int) -> int:
        if unsettled:
            message = (
                f"{unsettled} seeds were still moving after max_iter={self.max_iter} steps, "
                "and are not modes; raise max_iter"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return unsettled

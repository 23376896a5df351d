"""Reading mean shift's settings: which density is climbed, and from where."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._engine.metric import check_directions
from torchdensity._kernels.lookup import KernelLike, find_kernel
from torchdensity._model.folded import check_supported
from torchdensity._model.space import SPHERE, read_space
from torchdensity._runtime.arguments import check_count
from torchdensity._runtime.tables import by_label, per_column, positions
from torchdensity._runtime.tensors import as_float_tensor, check_points
from torchdensity._selection.request import Request
from torchdensity._selection.selection import kernel_ratio
from torchdensity.estimators.base import Estimator, column_labels
from torchdensity.estimators.density import sample_weights
from torchdensity.estimators.kernel_base import KernelModel
from torchdensity.estimators.spherical import (
    SphericalKernelDensity,
    directions,
    in_radians,
    read_directions,
)
from torchdensity.modes.cells import bin_seeds
from torchdensity.modes.landscape import Landscape, climbable_kernel


class MeanShiftBase(Estimator):
    """The settings that describe the density and the seeds; see MeanShift."""

    bandwidth: Any
    kernel: KernelLike
    seeds: Any
    bin_seeding: bool
    min_bin_freq: int
    max_iter: int
    bandwidth_type: str | None
    bounds: Any
    period: Any
    progress: bool
    spherical: bool
    degrees: bool

    def _rows(self, X: Any) -> tuple[Tensor, dict[str, Any]]:
        """A copy of the rows, as unit vectors on the sphere, and the facts about them."""
        points, facts = self._training_points(X)
        lent = isinstance(self.bandwidth, SphericalKernelDensity)
        degrees = bool(self.degrees or (lent and self.bandwidth.degrees))
        facts |= {"_in_degrees": degrees, "_spherical": bool(self.spherical or lent or degrees)}
        if facts["_spherical"]:
            points = read_directions(points, facts["_feature_names"], degrees)
        return points.clone(memory_format=torch.contiguous_format), facts

    def _borrowed(
        self, kde: Any, X: Any, facts: dict[str, Any], sample_weight: Any
    ) -> tuple[Tensor, Any, Any]:
        """A density's typical bandwidth, for this kernel, and its bounds and periods."""
        if not kde.__sklearn_is_fitted__():
            # scikit-learn's clone hands on an unfitted copy.
            kde = type(kde)(**kde.get_params(deep=False)).fit(X, sample_weight=sample_weight)
        width, dim = kde.bandwidth_.detach(), kde.data_.shape[1]
        bounds, period = getattr(kde, "bounds_", None), getattr(kde, "period_", None)
        lent, wanted = column_labels(vars(kde)), column_labels(facts)
        if lent and wanted and (order := positions(lent, wanted, "bandwidth")) is not None:
            for axis in range(width.ndim):
                width = width.index_select(axis, torch.tensor(order, device=width.device))
            bounds, period = (each and [each[d] for d in order] for each in (bounds, period))
        bounds = bounds if self.bounds is None else self.bounds
        period = period if self.period is None else self.period
        if width.ndim == 2 and not (bounds is None and period is None):
            width = width.diagonal().sqrt()
        ours, theirs = (
            kernel_ratio(find_kernel(kernel), dim, width.ndim == 2)
            for kernel in (climbable_kernel(self.kernel), kde._kernel)
        )
        return width * (ours / theirs), bounds, period

    def _request(
        self, X: Any, data: Tensor, facts: dict[str, Any], sample_weight: Any, bandwidth: Any
    ) -> Request:
        check_count(self.max_iter, "max_iter")
        kernel = find_kernel(climbable_kernel(self.kernel))
        bounds, period, kind = self.bounds, self.period, self.bandwidth_type
        weights = sample_weights(sample_weight, data)
        if isinstance(bandwidth, KernelModel):
            bandwidth, bounds, period = self._borrowed(bandwidth, X, facts, sample_weight)
        elif bandwidth is None:
            bandwidth = "auto"
        elif not isinstance(bandwidth, float | int | str):
            bandwidth = per_column(bandwidth, column_labels(facts), "bandwidth")
        space = read_space(bounds, period, data.shape[1])
        if facts["_spherical"]:
            if space.axes or kind not in (None, "scalar"):
                raise ValueError("on the sphere there are no bounds or periods, and one bandwidth")
            space, kind, bandwidth = SPHERE, "scalar", in_radians(bandwidth, facts["_in_degrees"])
        request = Request(
            bandwidth, kind, kernel, data, weights, progress=self.progress, space=space
        )
        if space.axes:
            if request.wants_matrix:
                raise ValueError(
                    "mean shift with bounds or a period needs a scalar or diagonal bandwidth"
                )
            check_supported(space, kernel, False, data)
        return request

    def _seeds(self, landscape: Landscape, facts: dict[str, Any]) -> Tensor | None:
        """None if the seeds are just the data."""
        if self.seeds is None:
            least = check_count(self.min_bin_freq, "min_bin_freq")
            return bin_seeds(landscape, least) if self.bin_seeding else None
        data, dim = landscape.data, facts["n_features_in_"]
        given = by_label(self.seeds, column_labels(facts), "seeds")
        seeds = as_float_tensor(given, "seeds", data.device).detach()
        seeds = seeds[:, None] if seeds.ndim == 1 and dim == 1 else seeds
        if seeds.ndim != 2 or seeds.shape[1] != dim or not len(seeds):
            raise ValueError(f"seeds must have shape (S, {dim}), got {tuple(seeds.shape)}")
        return self._onto(landscape, seeds, facts["_in_degrees"], "seeds").to(data.dtype)

    @staticmethod
    def _onto(landscape: Landscape, points: Tensor, degrees: bool, name: str) -> Tensor:
        """Rows as the user gives them, where the density lives."""
        check_points(points, name)
        if not landscape.space.spherical:
            return landscape.fold(points)
        if not degrees:
            check_directions(points, name)
        return directions(points, degrees)

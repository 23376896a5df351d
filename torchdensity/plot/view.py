"""Placing an estimator's data on the page: coordinates, limits and the grid to score."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from torchdensity._runtime.tensors import as_float_tensor
from torchdensity.estimators.base import Estimator
from torchdensity.estimators.density import DensityEstimator
from torchdensity.estimators.histogram import HistogramDensity
from torchdensity.plot.style import Array, dot_area, labelled_axes

MAX_DOTS = 5000
MAX_RUG = 500


def as_float64(tensor: torch.Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def some_rows(count: int, most: int, shares: Array | None = None) -> Array:
    """The same rows every time, and no draw from anyone's random state."""
    return np.sort(
        np.random.default_rng(0).choice(count, min(count, most), replace=False, p=shares)
    )


def require(estimator: Any, attribute: str, kind: str) -> None:
    if not isinstance(estimator, Estimator):
        raise ValueError(f"estimator must be a torchdensity model, got {type(estimator).__name__}")
    estimator._require_fitted()
    if not hasattr(type(estimator), attribute):
        raise ValueError(f"this picture needs {kind}, not a {type(estimator).__name__}")


class View:
    """An estimator's data on the page, where the sphere is a map and the circle is its angle."""

    def __init__(self, estimator: Any, dims: tuple[int, ...], limits: Any = None) -> None:
        self.estimator, self.spherical = estimator, hasattr(estimator, "degrees")
        self.binned = isinstance(estimator, HistogramDensity)
        self.data = torch.cat(estimator.occupied_bins()[:2]) if self.binned else estimator.data_
        self.dim = dim = self.data.shape[1] - self.spherical
        if dim not in dims:
            raise ValueError(
                f"this picture needs a model of {' or '.join(map(str, dims))} dimensions, but this "
                f"one has {dim}; fit it to fewer columns"
            )
        if len(self.data) == 0:
            raise ValueError("every point lay outside the histogram's range; nothing to draw")
        self.names = estimator._feature_names or (["x"] if dim == 1 else ["x1", "x2"])
        self.periods = getattr(estimator, "period_", None) or [None] * dim
        self.points = as_float64(self.data)
        if self.spherical:
            self.names = ["angle (degrees)"] if dim == 1 else ["longitude", "latitude"]
            self.periods, self.points = [360.0, None][:dim], to_angles(self.points)
        weights = getattr(estimator, "weights_", None)
        self.weights = None if weights is None else as_float64(weights)
        self.automatic = limits is None
        self.limits = self._own_limits() if limits is None else _read_limits(limits, dim)
        self.points = self.wrapped(self.points)

    def _weighty_rows(self) -> Array:
        """All but the lightest rows, which together hold a thousandth of the weight."""
        if self.weights is None:
            return np.arange(len(self.points))
        ordered = np.sort(self.weights)
        least = ordered[np.searchsorted(ordered.cumsum(), 1e-3 * ordered.sum())]
        return np.flatnonzero(self.weights >= least)

    def _own_limits(self) -> Array:
        points, reach = self.points[self._weighty_rows()], np.zeros(self.dim)
        if isinstance(self.estimator, DensityEstimator) and hasattr(self.estimator, "bandwidth_"):
            width = as_float64(torch.as_tensor(self.estimator.bandwidth_))
            reach += 3 * (np.sqrt(width.diagonal()) if width.ndim == 2 else width)
        bounds = getattr(self.estimator, "bounds_", None) or [(None, None)] * self.dim
        if self.spherical and self.dim == 2:
            # Centred on the data, so that a cluster on the date line is drawn whole.
            middle = np.angle(np.exp(1j * np.radians(points[:, 0])).sum(), deg=True)
            points[:, 0] = (points[:, 0] - middle + 180) % 360 + middle - 180
            reach = np.degrees(reach) / [np.cos(np.radians(np.abs(points[:, 1]).max())), 1]
            bounds = [(middle - 180, middle + 180), (-90, 90)]
        low, high = points.min(0), points.max(0)
        share = 0.15 if hasattr(self.estimator, "loo_log_prob") and not reach.any() else 0.05
        margin = np.maximum(reach, share * (high - low))
        margin = np.where(margin > 0, margin, np.maximum(1, 0.05 * np.abs(low)))
        limits = np.stack([low - margin, high + margin], 1)
        for axis, period in enumerate(self.periods):
            if period is not None and not (self.spherical and self.dim == 2):
                limits[axis] = np.array([0, period]) - (period / 2 if low[axis] < 0 else 0)
            elif bounds[axis] is not None and any(end is not None for end in bounds[axis]):
                limits[axis] = np.clip(limits[axis], *bounds[axis])
        return limits

    def wrapped(self, points: Array) -> Array:
        points = points.copy()
        for axis, period in enumerate(self.periods):
            if period is not None:
                start = self.limits[axis, 0]
                points[..., axis] = (points[..., axis] - start) % period + start
        return points

    def as_input(self, points: Array) -> torch.Tensor:
        if self.spherical:
            points = points[:, ::-1].copy() if self.estimator._degrees else _unit_vectors(points)
        dtype = torch.promote_types(self.data.dtype, torch.float32)
        return torch.tensor(points[:, 0] if points.shape[1] == 1 else points).to(
            self.data.device, dtype
        )

    def log_density(self, points: Array) -> Array:
        return as_float64(self.estimator.score_samples(self.as_input(points)))

    def grid(self, steps: int) -> tuple[list[Array], Array]:
        """Ticks on each axis, finer where the data is, and the (M, D) points that they span."""
        ticks = []
        sample = self.points[some_rows(len(self.points), MAX_DOTS)]
        for values, (low, high) in zip(sample.T, self.limits, strict=True):
            among = np.quantile(values, np.linspace(0, 1, steps // 2)).clip(low, high)
            ticks.append(np.union1d(np.linspace(low, high, steps), among))
        return ticks, np.stack(np.meshgrid(*ticks), -1).reshape(-1, self.dim)

    def axes(self, ax: Axes | None, y_name: str = "") -> Axes:
        ax = labelled_axes(ax, self.names[0], y_name if self.dim == 1 else self.names[1])
        sides: Any = ((ax.get_xlim, ax.set_xlim), (ax.get_ylim, ax.set_ylim))
        for ends, (get_limits, set_limits) in zip(self.limits, sides, strict=False):
            # Unless told otherwise, keep in sight what was drawn before.
            shown = [*ends, *get_limits()] if self.automatic and ax.has_data() else ends
            set_limits(min(shown), max(shown))
        return ax

    def mark_data(
        self, ax: Axes, colours: Array | None = None, most: int = MAX_DOTS, **style: Any
    ) -> None:
        """Dots, or in one dimension a rug; ``colours`` has one for each row."""
        rows, most = self._weighty_rows(), most if self.dim == 2 else MAX_RUG
        shares = None if self.weights is None else self.weights[rows] / self.weights[rows].sum()
        rows = rows[some_rows(len(rows), most, shares)]
        points = self.points[rows]
        colour: Any = "0.25" if colours is None else colours[rows]
        if self.dim == 1:
            ax.vlines(points[:, 0], 0, 0.04, colour, lw=0.8, transform=ax.get_xaxis_transform())
        else:
            style = {"s": dot_area(len(rows)), "c": colour, "lw": 0, **style}
            ax.scatter(points[:, 0], points[:, 1], **style)


def to_angles(vectors: Array) -> Array:
    x, y, *height = vectors.T
    return np.degrees([np.arctan2(y, x), *(np.arctan2(z, np.hypot(x, y)) for z in height)]).T


def _unit_vectors(angles: Array) -> Array:
    around, *up = np.radians(angles).T
    flat = np.stack([np.cos(around), np.sin(around)], 1)
    return np.column_stack([flat * np.cos(up[0])[:, None], np.sin(up[0])]) if up else flat


def _read_limits(limits: Any, dim: int) -> Array:
    pairs = np.atleast_2d(as_float64(as_float_tensor(limits, "limits")))
    if pairs.shape != (dim, 2) or not (np.isfinite(pairs).all() and (np.diff(pairs) > 0).all()):
        raise ValueError(
            f"limits must be a finite (low, high) for each of {dim} axes, got {limits}"
        )
    return pairs

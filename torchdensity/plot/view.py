"""Placing an estimator's data on the page: coordinates, limits and the grid to score."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from torchdensity._runtime.categorical import as_codes, from_codes
from torchdensity.estimators.base import Estimator, column_labels
from torchdensity.estimators.density import DensityEstimator
from torchdensity.estimators.histogram import HistogramDensity
from torchdensity.estimators.spherical import SphericalKernelDensity
from torchdensity.plot.limits import bulk, outside, quantiles, read_limits, with_margin
from torchdensity.plot.style import (
    PLAIN,
    Array,
    as_float64,
    dot_area,
    labelled_axes,
    note_strays,
)

MAX_DOTS = 5000
MAX_RUG = 500
_PLACES = dict.fromkeys(("lat", "latitude"), "latitude") | dict.fromkeys(
    ("lon", "long", "lng", "longitude"), "longitude"
)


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


def is_spherical(estimator: Estimator) -> bool:
    return getattr(estimator, "_spherical", isinstance(estimator, SphericalKernelDensity))


def weighty_rows(weights: Array | None, count: int) -> Array:
    """All but the lightest rows, which together hold a thousandth of the weight."""
    if weights is None:
        return np.arange(count)
    return np.flatnonzero(weights >= quantiles(weights, 1e-3, weights))


class View:
    """An estimator's data on the page.

    There the sphere is a map, the circle is its angle, and each category is a strip of unit width.
    Limits that are not given leave strays out, but show ``least_share`` of the data's weight.
    """

    def __init__(
        self, estimator: Any, dims: tuple[int, ...], limits: Any = None, least_share: float = 0.0
    ) -> None:
        self.estimator, self.spherical = estimator, is_spherical(estimator)
        self.binned = isinstance(estimator, HistogramDensity)
        self.data = torch.cat(estimator.occupied_bins()[:2]) if self.binned else estimator.data_
        self.dim = dim = self.data.shape[1] - self.spherical
        if dim not in dims:
            raise ValueError(
                f"this picture needs a model of {' or '.join(map(str, dims))} dimensions, but this "
                f"one has {dim}; fit it to fewer columns, or use corner"
            )
        if len(self.data) == 0:
            raise ValueError("every point lay outside the histogram's range; nothing to draw")
        unnamed = ["x"] if dim == 1 else [f"x{axis + 1}" for axis in range(dim)]
        self.names = [str(name) for name in column_labels(vars(estimator)) or unnamed]
        self.periods = getattr(estimator, "period_", None) or [None] * dim
        self.bounds = getattr(estimator, "bounds_", None) or [None] * dim
        self.categories = estimator._categories or [None] * dim
        if self.spherical:
            self.names = ["angle (degrees)"] if dim == 1 else ["longitude", "latitude"]
            self.periods = [360.0, None][:dim]
        self.points = self.placed(self.data, vectors=True)
        weights = getattr(estimator, "weights_", None)
        if self.binned:
            weights = estimator.occupied_bins()[2].repeat(2)
        self.weights = None if weights is None else as_float64(weights)
        self.automatic = limits is None
        if limits is not None:
            self.limits = read_limits(limits, dim)
        else:
            self.limits = self._limits_of_data(least_share)
            self._make_room_for_tails(least_share)
        self.points = self.wrapped(self.points)

    def placed(self, rows: torch.Tensor, vectors: bool = False) -> Array:
        """The model's rows on the page. ``vectors`` says that places are not in degrees."""
        rows = rows[:, None] if rows.ndim == 1 else rows
        if self.spherical:
            degrees = self.estimator._degrees and not vectors
            return as_float64(rows.flip(1)) if degrees else _angles(as_float64(rows))
        points = as_float64(as_codes(rows, self.categories))
        for axis, known in enumerate(self.categories):
            if known is not None:
                points[:, axis] += np.random.default_rng(axis).uniform(-0.5, 0.5, len(points))
        return points

    def place(self, X: Any) -> Array:
        """Users' rows on the page."""
        rows, shape = self.estimator._query_points(X)
        if len(shape) != 1 or len(rows) == 0:
            raise ValueError(
                f"X must have a point in each row, got shape {(*shape, rows.shape[1])}"
            )
        return self.wrapped(self.placed(rows))

    def draws(self, count: int, seed: int = 0) -> Array:
        generator = torch.Generator(self.data.device).manual_seed(seed)
        with torch.no_grad():
            rows = self.estimator._query_points(self.estimator.sample(count, generator))[0]
        return self.wrapped(self.placed(rows))

    def _kernel_reach(self) -> Array:
        width = getattr(self.estimator, "bandwidth_", None)
        if (
            width is None
            or not isinstance(self.estimator, DensityEstimator)
            or any(self.categories)
        ):
            return np.zeros(self.dim)
        width = as_float64(torch.as_tensor(width))
        return np.zeros(self.dim) + 3 * (np.sqrt(width.diagonal()) if width.ndim == 2 else width)

    def _limits_of_data(self, least_share: float) -> Array:
        rows, reach = weighty_rows(self.weights, len(self.points)), self._kernel_reach()
        points, is_map = self.points[rows], self.spherical and self.dim == 2
        if is_map:
            # Centred on the data, so that a cluster on the date line is drawn whole.
            middle = np.angle(np.exp(1j * np.radians(points[:, 0])).sum(), deg=True)
            points[:, 0] = (points[:, 0] - middle + 180) % 360 + middle - 180
            self.bounds = [(middle - 180, middle + 180), (-90, 90)]
        limits = bulk(points, None if self.weights is None else self.weights[rows], least_share)
        if is_map:
            reach = np.degrees(reach) / [np.cos(np.radians(np.abs(limits[1]).max())), 1]
        if str(getattr(self.estimator, "bandwidth", "")) == "auto" and not self.spherical:
            # Its kernels may sit well inside the data, so only draws show how far they reach.
            spans = np.diff(limits)[:, 0]
            reach = np.where(spans > 0, np.minimum(reach, 0.08 * spans), reach)
        share = 0.15 if hasattr(self.estimator, "loo_log_prob") and not reach.any() else 0.05
        limits = with_margin(limits, share, reach)
        for axis, (period, known) in enumerate(zip(self.periods, self.categories, strict=True)):
            if known is not None:
                limits[axis] = -0.5, len(known) - 0.5
            elif period is not None and not is_map:
                start = -period / 2 if points[:, axis].min() < 0 else 0
                limits[axis] = start, start + period
            else:
                limits[axis] = _within(limits[axis], self.bounds[axis])
        return limits

    def _make_room_for_tails(self, least_share: float) -> None:
        """Kernels may be far wider than the typical one, so the model's own draws have a say."""
        samples = isinstance(self.estimator, DensityEstimator) and hasattr(self.estimator, "sample")
        if self.binned or self.spherical or not samples:
            return
        strays = np.average(outside(self.wrapped(self.points), self.limits), weights=self.weights)
        draws, tail = self.draws(8000), min(0.002, (1 - least_share) / 40) + 1.3 * strays
        near = ~outside(draws, with_margin(self.limits, 1.0, 2 * self._kernel_reach()))
        if near.any() and tail < 0.5:
            self.include(np.quantile(draws[near], [tail, 1 - tail], axis=0), margin=0)

    def include(self, points: Array, margin: float = 0.05) -> None:
        """Widen the limits to show these points."""
        ends = np.stack([np.nanmin(points, 0), np.nanmax(points, 0)], 1)
        low, high = (ends + margin * np.diff(ends) * [-1, 1]).T
        for axis, bounds in enumerate(self.bounds):
            if self.periods[axis] is None and self.categories[axis] is None:
                ends = np.array(
                    [min(self.limits[axis, 0], low[axis]), max(self.limits[axis, 1], high[axis])]
                )
                self.limits[axis] = _within(ends, bounds)

    def wrapped(self, points: Array) -> Array:
        points = points.copy()
        for axis, period in enumerate(self.periods):
            if period is not None:
                start = self.limits[axis].mean() - period / 2
                points[..., axis] = (points[..., axis] - start) % period + start
        return points

    def as_input(self, points: Array) -> torch.Tensor:
        if self.spherical:
            points = points[:, ::-1] if self.estimator._degrees else _unit_vectors(points)
        rows = torch.tensor(points.copy())
        if any(self.categories):
            for axis, known in enumerate(self.categories):
                if known is not None:
                    rows[:, axis] = rows[:, axis].round().clamp(0, len(known) - 1)
            rows = from_codes(rows, self.categories)
        dtype = torch.promote_types(self.data.dtype, torch.float32)
        return self.estimator._as_query(rows).to(dtype).to(self.data.device)

    def log_density(self, points: Array) -> Array:
        return as_float64(self.estimator.score_samples(self.as_input(points)))

    def grid(self, steps: int) -> tuple[list[Array], Array]:
        """Ticks on each axis, finer where the data is, and the (M, D) points that they span."""
        ticks = []
        sample = self.points[some_rows(len(self.points), MAX_DOTS)]
        for values, (low, high), known in zip(sample.T, self.limits, self.categories, strict=True):
            among = np.quantile(values, np.linspace(0, 1, steps // 2))
            if known is not None:
                among = (np.arange(len(known))[:, None] + [-0.499, 0.499]).ravel()
            ticks.append(np.union1d(np.linspace(low, high, steps), among.clip(low, high)))
        return ticks, np.stack(np.meshgrid(*ticks), -1).reshape(-1, self.dim)

    def axes(self, ax: Axes | None, y_name: str = "") -> Axes:
        ax = labelled_axes(ax, self.names[0], y_name if self.dim == 1 else self.names[1])
        earlier = self.automatic and ax.has_data()
        for axis, ends, known in zip((ax.xaxis, ax.yaxis), self.limits, self.categories):  # noqa: B905
            # Unless told otherwise, keep in sight what was drawn before.
            shown = [*ends, *axis.get_view_interval()] if earlier else ends
            if known is not None:
                axis.set_ticks(range(len(known)), [str(name) for name in known], **PLAIN)
            (ax.set_xlim if axis is ax.xaxis else ax.set_ylim)(min(shown), max(shown))
        if self.spherical and self.dim == 2 and np.abs(self.limits[0]).max() > 180:
            ax.xaxis.set_major_formatter(
                lambda x, _: f"{180 - (180 - x) % 360:g}".replace("-", "\u2212")
            )
        places = [_PLACES.get(name.strip().lower()) for name in self.names]
        if set(places) == {"latitude", "longitude"}:
            latitudes = self.limits[places.index("latitude")]
            if abs(latitudes.mean()) < 90:
                # A degree of longitude is shorter than one of latitude, by the cosine of the latitude.
                shrink = max(np.cos(np.radians(latitudes.mean())), 0.1)
                ax.set_aspect(1 / shrink if places[1] == "latitude" else shrink)
        if self.automatic:
            strays = outside(self.points, self.limits)
            if self.binned:
                note_strays(ax, 0, np.average(strays, weights=self.weights))
            else:
                note_strays(ax, int(strays[weighty_rows(self.weights, len(strays))].sum()))
        return ax

    def mark_data(
        self, ax: Axes, colours: Array | None = None, most: int = MAX_DOTS, **style: Any
    ) -> None:
        """Dots, or in one dimension a rug; ``colours`` has one for each row."""
        rows, most = (
            weighty_rows(self.weights, len(self.points)),
            most if self.dim == 2 else MAX_RUG,
        )
        shares = None if self.weights is None else self.weights[rows] / self.weights[rows].sum()
        rows = rows[some_rows(len(rows), most, shares)]
        points = self.points[rows]
        colour: Any = "0.25" if colours is None else colours[rows]
        if self.dim == 1:
            colour = style.get("color", colour)
            ax.vlines(points[:, 0], 0, 0.04, colour, lw=0.8, transform=ax.get_xaxis_transform())
        else:
            style = {"s": dot_area(len(rows)), "c": colour, "lw": 0, **style}
            ax.scatter(points[:, 0], points[:, 1], **style)


def _within(ends: Array, bounds: tuple[float | None, float | None] | None) -> Array:
    low, high = bounds or (None, None)
    return ends.clip(-np.inf if low is None else low, np.inf if high is None else high)


def _angles(vectors: Array) -> Array:
    x, y, *height = vectors.T
    return np.degrees([np.arctan2(y, x), *(np.arctan2(z, np.hypot(x, y)) for z in height)]).T


def _unit_vectors(angles: Array) -> Array:
    around, *up = np.radians(angles).T
    flat = np.stack([np.cos(around), np.sin(around)], 1)
    return np.column_stack([flat * np.cos(up[0])[:, None], np.sin(up[0])]) if up else flat

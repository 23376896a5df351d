"""Pictures of a density, and of how its bandwidth was learned."""

from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator

from torchdensity._runtime.arguments import check_choice
from torchdensity._runtime.tensors import as_float_tensor
from torchdensity.estimators.histogram import HistogramDensity
from torchdensity.plot.style import Array, dot_area, labelled_axes, plain_legend, plain_log_ticks
from torchdensity.plot.view import MAX_DOTS, MAX_RUG, View, as_float64, require, to_angles

_MAX_MESH = 2**22
_LEVEL_SAMPLES = 20_000
_CONTOUR_DOTS = 600  # More would hide the innermost region.


def _outline(histogram: HistogramDensity) -> tuple[Array, Array]:
    """The corners of a 1-D histogram's steps. Only occupied bins are visited."""
    low, high, counts = (as_float64(part).ravel() for part in histogram.occupied_bins())
    heights = counts / counts.sum() / (high - low)
    x, y = np.stack([low, low, high, high], 1), heights[:, None] * [0, 1, 1, 0]
    keep = np.ones(x.shape, bool)
    keep[1:, 0] = keep[:-1, 3] = low[1:] != high[:-1]
    return x[keep], y[keep]


def curve(
    estimator: Any,
    ax: Axes | None = None,
    *,
    data: str | None = "auto",
    limits: Any = None,
    **style: Any,
) -> Axes:
    """A 1-D density, over its data as a "rug", a "histogram" or None; ``style`` goes to the line."""
    require(estimator, "score_samples", "a density")
    check_choice(data, ("auto", "rug", "histogram", None), "data")
    view = View(estimator, (1,), limits)
    if view.binned:
        if data not in ("auto", None):
            raise ValueError("data: a HistogramDensity keeps no data to show; pass data=None")
        data, (x, y) = None, _outline(estimator)
    else:
        (x,), points = view.grid(1000)
        y = np.exp(view.log_density(points))
    if data == "auto":
        data = "rug" if len(view.points) <= MAX_RUG else "histogram"
    ax = view.axes(ax, "density per radian" if view.spherical else "density")
    if data == "histogram":
        edges, heights = _outline(HistogramDensity().fit(view.points, sample_weight=view.weights))
        ax.fill(edges, np.degrees(heights) if view.spherical else heights, color="0.85", lw=0)
    elif data == "rug":
        view.mark_data(ax)
    (line,) = ax.plot(x, y, **style)
    # Unlike set_ylim, this leaves room to grow for a taller curve drawn later.
    line.sticky_edges.y.append(0)
    ax.update_datalim([(x[0], 0)])
    return ax


def _levels(view: View, masses: Array) -> Array:
    estimator = view.estimator
    if hasattr(estimator, "level"):
        return as_float64(estimator.level(masses.tolist()))
    if hasattr(estimator, "sample"):
        generator = torch.Generator(view.data.device).manual_seed(0)
        scores = estimator(estimator.sample(_LEVEL_SAMPLES, generator))
    else:
        # A neighbour density has no finite mass, so its regions hold these shares of the data.
        scores = estimator.loo_log_prob()
    return np.quantile(as_float64(scores), 1 - masses, method="lower")


@torch.no_grad()
def contours(
    estimator: Any,
    ax: Axes | None = None,
    *,
    masses: Any = (0.5, 0.8, 0.95),
    data: bool = True,
    limits: Any = None,
    cmap: str = "Blues",
) -> Axes:
    """The smallest regions that hold the given ``masses`` of a 2-D density."""
    require(estimator, "score_samples", "a density")
    view, shares = (
        View(estimator, (2,), limits),
        np.unique(as_float64(as_float_tensor(masses, "masses"))),
    )
    if not (len(shares) and ((shares > 0) & (shares < 1)).all()):
        raise ValueError(f"masses must lie between 0 and 1, got {masses}")
    # A flat density gives several masses one level, and the largest of them describes its region.
    levels, first = np.unique(_levels(view, shares[::-1]), return_index=True)
    (x, y), points = view.grid(160)
    # Heights are relative, so that no unit overflows; the slack keeps a plateau inside its level.
    heights = np.exp(np.minimum(view.log_density(points) - levels[-1], 1)).reshape(len(y), len(x))
    cuts = np.exp(levels - levels[-1] - 1e-6)
    colours = colormaps[cmap](np.linspace(0.2, 0.65, len(cuts)))
    ax = view.axes(ax)
    filled = ax.contourf(x, y, heights, [*cuts, 3], colors=colours)
    ax.contour(x, y, heights, cuts, colors=[colormaps[cmap](0.9)], linewidths=0.7)
    if data and not view.binned:
        view.mark_data(ax, most=_CONTOUR_DOTS, s=dot_area(len(view.points)) / 2.5, alpha=0.5)
    names = [f"{100 * share:g}%" for share in shares[::-1][first]]
    plain_legend(ax, filled.legend_elements()[0][::-1], names[::-1])
    return ax


def cells(
    estimator: Any, ax: Axes | None = None, *, limits: Any = None, cmap: str = "viridis"
) -> Axes:
    """A 2-D histogram's occupied cells, coloured by density."""
    require(estimator, "occupied_bins", "a HistogramDensity")
    view = View(estimator, (2,), limits)
    ax, total = view.axes(ax), float(estimator.counts_.sum())
    shown: Any
    if estimator.n_bins_[0] * estimator.n_bins_[1] <= _MAX_MESH:
        x, y = map(as_float64, estimator.edges_)
        heights = as_float64(estimator.counts_).T / total / np.diff(x) / np.diff(y)[:, None]
        shown = ax.pcolormesh(x, y, np.ma.masked_equal(heights, 0), cmap=cmap, rasterized=True)
    else:
        low, high, counts = map(as_float64, estimator.occupied_bins())
        corners = np.where([[0, 0], [1, 0], [1, 1], [0, 1]], high[:, None], low[:, None])
        shown = PolyCollection(list(corners), cmap=cmap, linewidths=0)
        shown.set_array(counts / total / (high - low).prod(1))
        ax.add_collection(shown)
        # A dot keeps a cell smaller than a pixel in sight.
        x, y = (low / 2 + high / 2).T
        ax.scatter(x, y, s=6, c=shown.get_array(), marker="s", cmap=cmap, norm=shown.norm, lw=0)
    ax.figure.colorbar(shown, ax=ax, label="density")
    return ax


def scatter(
    estimator: Any, ax: Axes | None = None, *, X: Any = None, limits: Any = None, **style: Any
) -> Axes:
    """2-D points, by default the training data, coloured by log density with the densest on top."""
    require(estimator, "score_samples", "a density")
    view = View(estimator, (2,), limits)
    if X is None and view.binned:
        raise ValueError("X: a HistogramDensity keeps no data; pass the points to show")
    points = view.points
    if X is not None:
        points = as_float64(as_float_tensor(estimator._by_name(X, "X"), "X"))
        if points.ndim != 2 or len(points) == 0:
            raise ValueError(f"X must have a point in each row, got shape {points.shape}")
        estimator._check_features(points.shape[1], "X")
        if view.spherical:
            points = points[:, ::-1] if estimator._degrees else to_angles(points)
        points = view.wrapped(points)
    scores, ax = view.log_density(points), view.axes(ax)
    order, colours = np.argsort(scores), colormaps.get_cmap(style.pop("cmap", "viridis"))
    style = {"s": dot_area(len(points)), "lw": 0, "rasterized": len(points) > MAX_DOTS, **style}
    x, y = points[order].T
    grey_where_empty = colours.with_extremes(bad="0.6")
    dots = ax.scatter(x, y, c=scores[order], cmap=grey_where_empty, plotnonfinite=True, **style)
    if X is not None and limits is None:
        ax.autoscale()
    ax.figure.colorbar(dots, ax=ax, label="log density")
    return ax


def learning_curve(estimator: Any, ax: Axes | None = None, *, show: str = "objective") -> Axes:
    """The "objective", or each axis's "bandwidth", at every step of ``bandwidth="loo"``."""
    require(estimator, "fit", "an estimator")
    check_choice(show, ("objective", "bandwidth"), "show")
    if not getattr(estimator, "history_", None):
        raise ValueError('this model learned no bandwidth; fit it with bandwidth="loo"')
    values, name = np.array(estimator.history_), "mean leave-one-out log density"
    if show == "bandwidth":
        values, name = as_float64(estimator.bandwidth_history_), "bandwidth"
        values = np.sqrt(values.diagonal(0, 1, 2)) if values.ndim == 3 else values
    ax = labelled_axes(ax, "step", name)
    lines = ax.plot(values, marker="o", markersize=3)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if show == "bandwidth":
        ax.set_yscale("log")
        plain_log_ticks(ax.yaxis)
    if len(lines) > 1:
        plain_legend(
            ax, lines, estimator._feature_names or [f"x{i + 1}" for i in range(len(lines))]
        )
    return ax

"""Pictures of a density, and of how its bandwidth was learned."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator

from torchdensity._runtime.arguments import check_choice
from torchdensity.estimators.histogram import HistogramDensity
from torchdensity.plot.limits import outside
from torchdensity.plot.style import (
    Array,
    as_float64,
    dot_area,
    labelled_axes,
    plain_legend,
    plain_log_ticks,
)
from torchdensity.plot.view import MAX_DOTS, MAX_RUG, View, require, some_rows

_MAX_MESH = 2**22
_MOST_CURVE_POINTS = 100_000


def _traced(view: View) -> tuple[Array, Array]:
    """Points of a 1-D density, with more between any two that a straight line would join wrongly."""
    x = view.grid(1000)[0][0]
    if hasattr(view.estimator, "sample"):
        rows = view.points[some_rows(len(view.points), MAX_DOTS)]
        x = np.union1d(x, rows[~outside(rows, view.limits), 0])
    y = np.exp(view.log_density(x[:, None]))
    unsure = np.arange(len(x) - 1)
    for _ in range(30):
        middle = (x[unsure] + x[unsure + 1]) / 2
        found = np.exp(view.log_density(middle[:, None]))
        wrong = np.abs(found - (y[unsure] + y[unsure + 1]) / 2) > 0.002 * y.max()
        after = unsure[wrong] + 1
        if not 0 < len(after) < _MOST_CURVE_POINTS - len(x):
            break
        x, y = np.insert(x, after, middle[wrong]), np.insert(y, after, found[wrong])
        unsure = ((after + np.arange(len(after)))[:, None] + [-1, 0]).ravel()
    return x, y


def _outline(histogram: HistogramDensity) -> tuple[Array, Array]:
    """The corners of a 1-D histogram's steps. Only occupied bins are visited."""
    low, high, counts = (as_float64(part).ravel() for part in histogram.occupied_bins())
    heights = counts / counts.sum() / (high - low)
    x, y = np.stack([low, low, high, high], 1), heights[:, None] * [0, 1, 1, 0]
    keep = np.ones(x.shape, bool)
    keep[1:, 0] = keep[:-1, 3] = low[1:] != high[:-1]
    return x[keep], y[keep]


def _data_outline(view: View) -> tuple[Array, Array]:
    """A histogram of the rows in sight, so that strays do not set the width of its bins."""
    shown = ~outside(view.points, view.limits)
    share = np.average(shown, weights=view.weights)
    if share == 0:
        return np.zeros(0), np.zeros(0)
    weights = None if view.weights is None else view.weights[shown]
    edges, heights = _outline(HistogramDensity().fit(view.points[shown], sample_weight=weights))
    return edges, share * heights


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
        x, y = _traced(view)
    if any(view.categories):
        data = None
    elif data == "auto":
        data = "rug" if len(view.points) <= MAX_RUG else "histogram"
    height = "probability" if any(view.categories) else "density"
    ax = view.axes(ax, "density per radian" if view.spherical else height)
    if data == "histogram":
        edges, heights = _data_outline(view)
        ax.fill(edges, np.degrees(heights) if view.spherical else heights, color="0.85", lw=0)
    elif data == "rug":
        view.mark_data(ax)
    (line,) = ax.plot(x, y, **style)
    # Unlike set_ylim, this leaves room to grow for a taller curve drawn later.
    line.sticky_edges.y.append(0)
    ax.update_datalim([(x[0], 0)])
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
    view = View(estimator, (2,), limits, least_share=0.0 if X is None else 1.0)
    if X is None and view.binned:
        raise ValueError("X: a HistogramDensity keeps no data; pass the points to show")
    points = view.points if X is None else view.place(X)
    scores, ax = view.log_density(points), view.axes(ax)
    order, colours = np.argsort(scores), colormaps.get_cmap(style.pop("cmap", "viridis"))
    style = {"s": dot_area(len(points)), "lw": 0, "rasterized": len(points) > MAX_DOTS, **style}
    x, y = points[order].T
    grey_where_empty = colours.with_extremes(bad="0.6")
    dots = ax.scatter(x, y, c=scores[order], cmap=grey_where_empty, plotnonfinite=True, **style)
    # A stray's score would leave one colour for all the other points.
    if "vmin" not in style and "norm" not in style:
        shown = scores[np.isfinite(scores) & ~outside(points, view.limits)]
        dots.set_clim(vmin=shown.min() if X is None and len(shown) else None)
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

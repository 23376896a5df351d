"""Pictures of clusters and classes."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from torchdensity.plot.style import as_float64, class_colours, plain_legend
from torchdensity.plot.view import View, require, some_rows

_MAX_PATHS = 80


@torch.no_grad()
def mean_shift(
    estimator: Any, ax: Axes | None = None, *, starts: Any = None, limits: Any = None
) -> Axes:
    """Clusters, their modes, and the paths from ``starts``: by default, some of the data."""
    require(estimator, "trajectories", "a MeanShift")
    view = View(estimator, (1, 2), limits)
    if starts is None:
        starts = view.as_input(view.points[some_rows(len(view.points), _MAX_PATHS)])
    steps = torch.as_tensor(estimator.trajectories(starts))
    paths = view.placed(steps.reshape(-1, estimator.n_features_in_))
    paths = view.wrapped(paths.reshape(len(steps), -1, view.dim))
    for axis, period in enumerate(view.periods):
        if period is not None:
            paths[1:][np.abs(np.diff(paths[..., axis], axis=0)) > period / 2] = np.nan
    modes = view.wrapped(view.placed(torch.as_tensor(estimator.cluster_centers_)))
    # Label -1, for a point in no cluster, picks the grey at the end.
    palette = np.vstack([class_colours(len(modes)), [0.7, 0.7, 0.7, 1]])
    ax = view.axes(ax, "step")
    view.mark_data(ax, palette[torch.as_tensor(estimator.labels_).numpy(force=True)], alpha=0.6)
    if view.dim == 1:
        counts = np.arange(len(paths))[:, None, None]
        paths = np.concatenate([paths, np.broadcast_to(counts, paths.shape)], 2)
        modes = np.column_stack([modes, np.full(len(modes), len(paths) - 1)])
        ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    ax.add_collection(LineCollection(list(paths.swapaxes(0, 1)), colors="0.2", linewidths=0.6))
    ax.scatter(
        modes[:, 0], modes[:, 1], s=170, c=palette[:-1], marker="*", edgecolors="black", zorder=3
    )
    return ax


@torch.no_grad()
def decision_regions(
    estimator: Any, ax: Axes | None = None, *, data: bool = True, limits: Any = None
) -> Axes:
    """Where a classifier predicts each class; in one dimension, with the posteriors."""
    require(estimator, "predict_proba", "a classifier")
    view, classes = View(estimator, (1, 2), limits), estimator.classes_
    ticks, points = view.grid(1000 if view.dim == 1 else 300)
    query, palette = view.as_input(points), class_colours(len(classes))
    predicted = estimator.predict(query)
    codes = np.searchsorted(
        classes, predicted.numpy(force=True) if torch.is_tensor(predicted) else predicted
    )
    ax, codes = view.axes(ax, "probability"), codes.reshape(-1, len(ticks[0]))
    if view.dim == 1:
        ticks, codes = [*ticks, np.array([0.0, 1.0])], codes.repeat(2, 0)
        for posterior, colour in zip(
            as_float64(estimator.predict_proba(query)).T, palette, strict=True
        ):
            ax.plot(ticks[0], posterior, color=colour)
        ax.set_ylim(-0.06, 1.03)
    pale = ListedColormap(0.3 * palette + 0.7)
    ax.pcolormesh(
        *ticks, codes, cmap=pale, vmin=-0.5, vmax=len(classes) - 0.5, rasterized=True, zorder=0
    )
    if data:
        view.mark_data(
            ax, palette[estimator.targets_.numpy(force=True)], edgecolors="white", lw=0.3
        )
    # Searching a mesh for the best place would take seconds.
    plain_legend(
        ax,
        [Patch(color=colour) for colour in palette],
        [str(name) for name in classes],
        loc="upper right",
    )
    return ax

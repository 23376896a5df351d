"""Pictures of regressors, conditional densities and outlier detectors."""

from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from torchdensity.plot.limits import bulk, outside, with_margin
from torchdensity.plot.style import (
    PLAIN,
    Array,
    as_float64,
    dot_area,
    note_strays,
    plain_legend,
    tints,
)
from torchdensity.plot.surfaces import read_masses
from torchdensity.plot.view import MAX_DOTS, View, require, some_rows


def _output_named(estimator: Any, output: Any) -> tuple[int, str]:
    count = estimator.targets_.shape[1]
    names = (
        estimator.target_names_in_ or ["y"] * (count == 1) or [f"y{n + 1}" for n in range(count)]
    )
    index = names.index(output) if output in names else output
    if not (isinstance(index, int) and 0 <= index < count):
        raise ValueError(f"output must be one of {names}, or its position, got {output!r}")
    return index, str(names[index])


def _draw_bands(ax: Axes, view: View, x: Array, masses: Array, color: Any) -> None:
    shares = np.concatenate([(1 - masses) / 2, (1 + masses) / 2])
    ends = as_float64(view.estimator.quantile(view.as_input(x[:, None]), shares)).T
    bands = [
        ax.fill_between(x, low, high, color=color, alpha=0.22, lw=0, zorder=1.5)
        for low, high in zip(*np.split(ends, 2), strict=True)
    ]
    handles = [Patch(color=color, alpha=1 - 0.78 ** (n + 1), lw=0) for n in range(len(bands))]
    plain_legend(ax, handles[::-1], [f"{100 * mass:g}%" for mass in masses[::-1]])


@torch.no_grad()
def regression(
    estimator: Any,
    ax: Axes | None = None,
    *,
    masses: Any = (0.5, 0.9),
    output: Any = 0,
    data: bool = True,
    limits: Any = None,
    **style: Any,
) -> Axes:
    """The predicted y over one or two features; ``output`` picks among several columns of y.

    Over one feature it is a line, and a conditional density adds the central bands that hold
    ``masses`` of y. Over two it is a colour. ``style`` goes to the line or the mesh.
    """
    require(estimator, "target_names_in_", "a regressor or a conditional density")
    view, shares = View(estimator, (1, 2), limits), read_masses(masses)
    index, name = _output_named(estimator, output)
    ticks, points = view.grid(300 if view.dim == 1 else 120)
    predicted = as_float64(estimator.predict(view.as_input(points))).reshape(len(points), -1)[
        :, index
    ]
    targets, rows = as_float64(estimator.targets_[:, index]), some_rows(len(view.points), MAX_DOTS)
    span = bulk(targets[:, None], view.weights)
    dots: dict[str, Any] = {"s": dot_area(len(rows)), "lw": 0}
    ax = view.axes(ax, name)
    if view.dim == 2:
        style = {"vmin": span[0, 0], "vmax": span[0, 1], "rasterized": True, **style}
        mesh = ax.pcolormesh(*ticks, predicted.reshape(-1, len(ticks[0])), **style)
        ax.figure.colorbar(mesh, ax=ax).set_label(name, **PLAIN)
        if data:
            colours = mesh.to_rgba(targets[rows])
            x, y = view.points[rows].T
            ax.scatter(x, y, s=dots["s"], c=colours, lw=0.3, edgecolors="white")
        return ax
    (line,) = ax.plot(ticks[0], predicted, **style)
    if hasattr(estimator, "quantile") and estimator.targets_.shape[1] == 1:
        _draw_bands(ax, view, ticks[0], shares, line.get_color())
    if data:
        ax.scatter(view.points[rows, 0], targets[rows], c="0.25", alpha=0.4, **dots)
        if strays := int(outside(targets[:, None], span).sum()):
            ax.set_ylim(with_margin(span, 0.05)[0])
            note_strays(ax, strays)
    return ax


@torch.no_grad()
def outliers(estimator: Any, ax: Axes | None = None, *, X: Any = None, limits: Any = None) -> Axes:
    """Where a detector finds rows typical, and which of ``X``, by default its data, it flags."""
    require(estimator, "offset_", "an OutlierDetector")
    view = View(estimator, (1, 2), limits)
    rows = estimator.data_ if X is None else estimator._query_points(X)[0]
    points = view.place(estimator._as_query(rows))
    flagged = as_float64(estimator.decision_function(estimator._as_query(rows))) < 0
    if view.automatic:
        # Outliers are the subject here, so only the very far ones are left out.
        view.points = points
        view.include(
            np.vstack([points[~outside(points, with_margin(view.limits, 2))], view.limits.T])
        )
    ticks, nodes = view.grid(1000 if view.dim == 1 else 160)
    margins = as_float64(estimator.decision_function(view.as_input(nodes)))
    ax, shade = view.axes(ax, "score"), tints("C0", 1)[0] * [1, 1, 1, 0.4]
    if view.dim == 1:
        scores = margins + estimator.offset_
        ax.plot(ticks[0], scores, color="C0", lw=0.8)
        ax.fill_between(ticks[0], estimator.offset_, scores, where=margins >= 0, color=shade, lw=0)
        points = np.column_stack([points, as_float64(estimator(estimator._as_query(rows)))])
    else:
        ax.contourf(*ticks, margins.reshape(-1, len(ticks[0])), [0, np.inf], colors=[shade])
    shown = ~outside(points[:, : view.dim], view.limits)
    typical = points[shown & ~flagged]
    typical = typical[some_rows(len(typical), MAX_DOTS)]
    ax.scatter(typical[:, 0], typical[:, 1], s=dot_area(len(points)) / 2, c="0.25", alpha=0.5, lw=0)
    x, y = points[shown & flagged].T
    ax.scatter(x, y, s=24, c="C3", marker="x", lw=1.2)
    handles = [Patch(color=shade, lw=0), Line2D([], [], color="C3", marker="x", ls="")]
    plain_legend(ax, handles, [f"p \u2265 {estimator.alpha:g}", f"{flagged.sum():,} flagged"])
    return ax

"""The regions that hold given masses of a 2-D density."""

from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes

from torchdensity.plot.limits import outside
from torchdensity.plot.style import Array, as_float64, dot_area, name_lines, plain_legend, tints
from torchdensity.plot.surfaces import (
    EMPTY,
    Grid,
    Mesh,
    levels_holding,
    misplaced,
    read_masses,
    refined,
)
from torchdensity.plot.view import View, require, some_rows

_PROBES = 30_000  # a mass is then right to 0.003, as one standard error
_MISPLACED = 0.012  # of the mass, on the wrong side of the smallest region's edge
_SEEDS = 10_000
_DOTS = 600  # More would hide the innermost region.


def _surface(view: View, masses: Array) -> tuple[Grid | Mesh, Array, list[str]]:
    """The surface to draw, its ascending levels, and the mass above each."""

    def log_density(points: Array) -> Array:
        return np.maximum(view.log_density(points), EMPTY)

    sampled = hasattr(view.estimator, "sample")
    probes = view.draws(_PROBES) if sampled else view.points[some_rows(len(view.points), _PROBES)]
    true, hidden = log_density(probes), outside(probes, view.limits)
    # A neighbour density has no finite mass, so its regions hold shares of its held-out rows.
    levels, names = levels_holding(
        true if sampled else as_float64(view.estimator.loo_log_prob()), masses
    )
    surface: Grid | Mesh
    for steps in (160, 480):
        (x, y), nodes = view.grid(steps)
        surface = Grid(x, y, log_density(nodes).reshape(len(y), len(x)))
        drawn = np.where(hidden, true, surface.at(probes))
        # A grid three times as fine misplaces about a ninth as much.
        if not _MISPLACED / 3 < (error := misplaced(drawn, true, levels)) < 12 * _MISPLACED:
            break
    if error > _MISPLACED:
        seeds = view.points[some_rows(len(view.points), 4 * _SEEDS)]
        seeds = np.vstack([seeds, view.draws(_SEEDS, seed=1)]) if sampled else seeds
        surface = refined(view.limits, seeds, levels, log_density)
        drawn = np.where(hidden, true, surface.at(probes))
    if sampled:
        # Given limits crop the regions; limits of our own choosing must show each one's whole mass.
        levels, names = levels_holding(np.where(hidden & view.automatic, EMPTY, drawn), masses)
    return surface, levels, names


@torch.no_grad()
def contours(
    estimator: Any,
    ax: Axes | None = None,
    *,
    masses: Any = (0.5, 0.8, 0.95),
    data: bool = True,
    limits: Any = None,
    cmap: str = "Blues",
    filled: bool = True,
    color: Any = None,
    label: str | None = None,
) -> Axes:
    """The smallest regions that hold the given ``masses`` of a 2-D density.

    With ``filled=False`` they are outlines alone. A ``label`` names the model in a legend that it
    shares with the others on these axes, and draws it in ``color``, by default the next in turn.
    """
    require(estimator, "score_samples", "a density")
    shares, shades = read_masses(masses), colormaps[cmap]
    view = View(estimator, (2,), limits, least_share=1 - 0.8 * (1 - shares[0]))
    surface, levels, names = _surface(view, shares)
    ax = view.axes(ax)
    if label is not None:
        color = ax.plot([], [], color=color, label=label)[0].get_color()
    if filled:
        fills = (
            shades(np.linspace(0.2, 0.65, len(levels)))
            if color is None
            else tints(color, len(levels))
        )
        top = max(surface.heights.max(), levels[-1]) + 1
        regions = surface.draw(ax, np.append(levels, top), True, colors=fills)
    outlines = surface.draw(
        ax,
        levels,
        False,
        colors=[shades(0.9) if color is None else color],
        linewidths=0.7 if filled else np.linspace(1.8, 0.7, len(levels))[::-1],
        linestyles="solid",
    )
    if data and not view.binned:
        colour = {} if color is None else {"c": None, "color": color}
        view.mark_data(ax, most=_DOTS, s=dot_area(len(view.points)) / 2.5, alpha=0.5, **colour)
    if label is None:
        handles = (regions if filled else outlines).legend_elements()[0]
        plain_legend(ax, handles[::-1], names[::-1])
    else:
        name_lines(ax, title=", ".join(names[::-1]))
    return ax

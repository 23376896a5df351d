"""A 2-D density as matplotlib will draw it, and the heights whose contours hold given masses.

A contour is drawn on a surface that is straight between its nodes, so the true density's level can
hold far more or less than its mass there. The levels are therefore read off the drawn surface, at
points drawn from the density. More nodes only bring the region closer to the smallest one.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.contour import ContourSet
from matplotlib.tri import LinearTriInterpolator, Triangulation

from torchdensity._runtime.tensors import as_float_tensor
from torchdensity.plot.limits import outside
from torchdensity.plot.style import Array, as_float64

EMPTY = -1e12  # stands for a log density of minus infinity
_TIE = 1e-4  # heights this close are one plateau
_ROUNDS = 5
_NODES_A_ROUND = 30_000


class Grid(NamedTuple):
    x: Array
    y: Array
    heights: Array  # (len(y), len(x))

    def at(self, points: Array) -> Array:
        column, row = (
            np.interp(values, ticks, np.arange(len(ticks))).clip(0, len(ticks) - 1.000001)
            for values, ticks in zip(points.T, (self.x, self.y), strict=True)
        )
        i, j, z = row.astype(int), column.astype(int), self.heights
        below, above = (z[k, j] + (column - j) * (z[k, j + 1] - z[k, j]) for k in (i, i + 1))
        return below + (row - i) * (above - below)

    def draw(self, ax: Axes, levels: Array, filled: bool, **style: Any) -> ContourSet:
        return (ax.contourf if filled else ax.contour)(*self, levels, **style)


class Mesh(NamedTuple):
    """Triangles, made in the unit square that ``limits`` maps to the page."""

    triangles: Triangulation
    limits: Array
    heights: Array

    def at(self, points: Array) -> Array:
        unit = (points - self.limits[:, 0]) / np.diff(self.limits).T
        return LinearTriInterpolator(self.triangles, self.heights)(*unit.T).filled(EMPTY)

    def draw(self, ax: Axes, levels: Array, filled: bool, **style: Any) -> ContourSet:
        unit = self.triangles
        x, y = self.limits[:, :1] + np.diff(self.limits) * [unit.x, unit.y]
        drawn = Triangulation(x, y, unit.triangles)
        return (ax.tricontourf if filled else ax.tricontour)(drawn, self.heights, levels, **style)


def read_masses(masses: Any) -> Array:
    """From the largest to the smallest, as their levels ascend."""
    shares = np.unique(as_float64(as_float_tensor(masses, "masses")))
    if not (len(shares) and ((shares > 0) & (shares < 1)).all()):
        raise ValueError(f"masses must lie between 0 and 1, got {masses}")
    return shares[::-1]


def levels_holding(heights: Array, masses: Array) -> tuple[Array, list[str]]:
    """Ascending levels, and the share of the heights above each. A plateau cannot be split."""
    cuts = np.maximum(np.quantile(heights, 1 - masses, method="lower"), 0.999 * EMPTY) - _TIE
    distinct = np.append(True, np.diff(cuts) > _TIE)
    held = (heights >= cuts[:, None]).mean(1)
    shown = np.where(np.abs(held - masses) < 0.01, masses, held.round(2))
    return cuts[distinct], [f"{100 * share:g}%" for share in shown[distinct]]


def misplaced(drawn: Array, true: Array, levels: Array) -> float:
    """The largest share of points that a contour puts on its wrong side."""
    return ((drawn >= levels[:, None]) != (true >= levels[:, None])).mean(1).max()


def refined(
    limits: Array, seeds: Array, levels: Array, log_density: Callable[[Array], Array]
) -> Mesh:
    """A mesh through the ``seeds``, with more nodes wherever a contour would cut an edge wrongly."""
    start, span = limits[:, 0], np.diff(limits).T
    frame = np.stack(np.meshgrid(*[np.linspace(0, 1, 65)] * 2), -1).reshape(-1, 2)
    nodes = np.vstack([frame, (seeds[~outside(seeds, limits)] - start) / span])
    heights = log_density(start + span * nodes)
    finished = False
    for turn in itertools.count(1):
        # Nodes closer than this would make triangles too thin to search.
        nodes, kept = np.unique((nodes * 2**23).round() @ [1, 1j], return_index=True)
        nodes, heights = np.stack([nodes.real, nodes.imag], 1) / 2**23, heights[kept]
        triangles = Triangulation(*nodes.T)
        if finished:
            break
        edges = triangles.edges[heights[triangles.edges].max(1) >= levels[0] - 0.5]
        low, high = np.take_along_axis(edges, heights[edges].argsort(1), 1).T
        drop = heights[high] - heights[low]
        # Down a Gaussian's flank, this step ends just outside the widest region.
        step = np.sqrt((heights[high] - levels[0] + 1.5) / np.maximum(drop, 1e-9)).clip(max=0.5)
        step[heights[low] <= EMPTY] = 0.5
        new = nodes[high] + step[:, None] * (nodes[low] - nodes[high])
        found = log_density(start + span * new)
        bands = np.searchsorted(levels, [heights[low], heights[high], found])
        wrong = (np.ptp(bands, axis=0) > 0) & (np.abs(heights[high] - step * drop - found) > 0.05)
        # An edge across the gap between two regions shows most. Cutting it makes no new one, so
        # the last round cuts only those.
        bridging, finished = wrong & (bands[2] < bands[0]), turn == _ROUNDS
        others = np.random.default_rng(0).permutation(np.flatnonzero(wrong & ~bridging))
        chosen = np.append(np.flatnonzero(bridging), others[: 0 if finished else _NODES_A_ROUND])
        if not len(chosen):
            break
        nodes, heights = np.vstack([nodes, new[chosen]]), np.append(heights, found[chosen])
    return Mesh(triangles, limits, heights)

"""The corner plot: every column's density, and every pair's regions."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from torchdensity.plot import marginals
from torchdensity.plot.chains import MOST_COLUMNS, Chain, read_chains
from torchdensity.plot.limits import bulk, outside, quantiles, read_limits, with_margin
from torchdensity.plot.marginals import CELLS
from torchdensity.plot.panels import label_panels, make_panels
from torchdensity.plot.style import Array, plain_legend, tints
from torchdensity.plot.surfaces import Grid, levels_holding, read_masses

_PROBES = 20_000
_TRUTH: dict[str, Any] = {"color": "0.15", "lw": 0.8, "ls": "--", "zorder": 4}
_MOST_TITLES = 3


class _Binned(NamedTuple):
    """A sample on the grids of its own panels."""

    chain: Chain
    weights: Array
    quarter: Array
    probes: Array  # evenly weighted rows
    limits: Array
    cells: list[Array]
    strays: int

    def ticks(self, axis: int) -> Array:
        """The cells' middles, and the two ends."""
        steps = np.concatenate([[0], np.arange(CELLS) + 0.5, [CELLS]]) / CELLS
        return self.limits[axis, 0] + steps * np.diff(self.limits[axis])

    def density(self, *axes: int) -> Array:
        shares = marginals.smoothed([self.cells[axis] for axis in axes], self.weights, self.quarter)
        # The slope carries on for the half cell to each end.
        ends = (np.pad(shares, 1, "edge") + np.pad(shares, 1, "reflect", reflect_type="odd")) / 2
        return ends.clip(0) / (np.diff(self.limits[list(axes)]) / CELLS).prod()


def _binned(chain: Chain, largest_mass: float) -> _Binned:
    points = chain.points
    weights = np.ones(len(points)) if chain.weights is None else chain.weights
    steps = (np.random.default_rng(0).random(_PROBES) + np.arange(_PROBES)) / _PROBES
    probes = points[
        np.searchsorted(weights.cumsum(), steps * weights.sum()).clip(max=len(points) - 1)
    ]
    seen = probes if len(points) > _PROBES or chain.weights is not None else points
    least_share, tail = 1 - 0.4 * (1 - largest_mass), min(1e-3, (1 - largest_mass) / 20)
    inner = np.vstack([bulk(values[:, None], None, least_share) for values in seen.T])
    # A large sample's extremes would leave most of each panel empty.
    limits = np.quantile(seen, [tail, 1 - tail], axis=0).T.clip(inner[:, :1], inner[:, 1:])
    limits = with_margin(limits, 0.07 + 0.5 / math.sqrt(len(points)))
    limits = limits.clip(chain.bounds[:, :1], chain.bounds[:, 1:])
    limits = np.where(np.diff(limits) > 0, limits, with_margin(limits, 0))
    cells = []
    for values, (low, high) in zip(np.ascontiguousarray(points.T), limits, strict=True):
        cell = ((values - low) * (CELLS / (high - low))).clip(0, CELLS - 1).astype(int)
        cells.append(np.where((values < low) | (values > high), CELLS, cell))
    far = outside(points, with_margin(limits, 0.5)) & (weights > 1e-3 * weights.mean())
    return _Binned(
        chain, weights, marginals.quarters(weights), probes, limits, cells, int(far.sum())
    )


def _interval(sample: _Binned, axis: int, density: Array, mass: float) -> tuple[float, float, str]:
    """The ends of a credible interval, and its description. Against a wall it has one side."""
    walled = (sample.limits[axis] == sample.chain.bounds[axis]) & (
        density[[0, -1]] > 0.8 * density.max()
    )
    shares = [(1 - mass) / 2, 0.5, (1 + mass) / 2]
    if walled.sum() == 1:
        shares = [0, 0.5, mass] if walled[0] else [1 - mass, 0.5, 1]
    low, middle, high = quantiles(sample.chain.points[:, axis], shares, sample.chain.weights)
    if high == low:
        return low, high, f"{middle:g}"
    # Two digits of the half width, in a power of ten if the numbers would be long.
    digits = 1 - math.floor(math.log10((high - low) / 2))
    power = 0 if -3 <= digits <= 4 else math.floor(math.log10(max(abs(low), abs(high))))

    def shown(value: float) -> str:
        return f"{round(value, digits) / 10.0**power:z.{max(0, digits + power)}f}"

    above, below = shown(high - middle), shown(middle - low)
    if walled.sum() == 1:
        text = f"< {shown(high)}" if walled[0] else f"> {shown(low)}"
    elif abs(high + low - 2 * middle) < 0.025 * (high - low):
        text = f"{shown(middle)} ± {shown((high - low) / 2)}"
    else:
        text = f"{shown(middle)} +{above} -{below}"
    return low, high, (f"({text})e{power}" if power else text).replace("-", "\u2212")


def _draw_column(
    ax: Axes, sample: _Binned, axis: int, mass: float | None, color: Any, filled: bool
) -> str:
    x, y, text = sample.ticks(axis), sample.density(axis), ""
    ax.plot(x, y, color=color, lw=1.3)
    if mass is not None:
        low, high, text = _interval(sample, axis, y, mass)
        inside = np.unique(x.clip(low, high))
        heights = np.interp(inside, x, y)
        if filled:
            ax.fill_between(inside, heights, color=color, alpha=0.25, lw=0)
        else:
            ax.vlines(inside[[0, -1]], 0, heights[[0, -1]], color, ":", lw=1)
    return text


def _draw_pair(
    ax: Axes, sample: _Binned, axes: list[int], masses: Array, color: Any, filled: bool
) -> None:
    heights = sample.density(*axes[::-1])
    if not heights.any():
        return
    grid = Grid(
        sample.ticks(axes[0]), sample.ticks(axes[1]), np.log(heights / heights.max() + 1e-12)
    )
    probes = sample.probes[:, axes]
    drawn = np.where(outside(probes, sample.limits[axes]), math.log(2e-12), grid.at(probes))
    levels = levels_holding(drawn, masses)[0]
    if filled:
        regions = grid.draw(ax, np.append(levels, 1), True, colors=tints(color, len(levels)))
        regions.set(edgecolor=color, linewidth=0.6, antialiased=True)
    else:
        grid.draw(ax, levels, False, colors=[color], linewidths=1.2, linestyles="solid")


@torch.no_grad()
def corner(
    samples: Any,
    figure: Figure | None = None,
    *,
    weights: Any = None,
    bounds: Any = None,
    truths: Any = None,
    masses: Any = (0.68, 0.95),
    interval: float | None = 0.68,
    columns: Any = None,
    names: Any = None,
    labels: Any = None,
    limits: Any = None,
    filled: bool | None = None,
    colors: Any = None,
) -> Figure:
    """Each column's density on the diagonal, and below it the regions of each pair of columns.

    Args:
        samples: an (N, D) array or table, or a fitted density; or several, as a list or by name.
        figure: an empty figure to draw on; by default, a new one.
        weights: one for each row; for several samples, a list or mapping of those.
        bounds: each column's (low, high), where the density may end abruptly.
        truths: each column's true value, to mark.
        masses: the shares of the weight that the regions hold.
        interval: the mass of the credible interval that is shaded and stated, or None.
        columns: those to draw, by name or position.
        names: of an array's columns.
        labels: text for each column's axis, in which "$...$" is typeset as mathematics.
        limits: each column's (low, high) on the page.
        filled: False draws the regions' outlines alone. By default only the first sample's are filled.
        colors: one for each sample.

    ``bounds``, ``truths``, ``labels`` and ``limits`` are lists with None for a column that has none,
    or mappings from the columns' names.

    >>> figure = corner(torch.randn(500, 2), Figure(), names=["a", "b"], truths={"a": 0.0})
    >>> len(figure.axes)
    3
    """
    shares, chains = read_masses(masses), read_chains(samples, weights, names)
    mass = None if interval is None else float(read_masses(interval)[0])
    first = chains[0]
    columns = [columns] if isinstance(columns, str | int) else columns
    every = list(range(first.points.shape[1]))
    axes = every if columns is None else first.axes_of(columns, "columns")
    if not 0 < len(axes) <= MOST_COLUMNS:
        raise ValueError(f"corner draws 1 to {MOST_COLUMNS} columns, not {len(axes)}; pass columns")
    truths, labels, limits = (
        [entries[axis] for axis in axes]
        for entries in map(
            first.per_column, (truths, labels, limits), ("truths", "labels", "limits")
        )
    )
    colors = [f"C{n}" for n in range(len(chains))] if colors is None else colors
    colors = [colors] if isinstance(colors, str) else list(colors)
    if len(colors) < len(chains):
        raise ValueError(f"colors needs one for each of the {len(chains)} samples")
    binned = [_binned(chain.bounded(bounds).only(axes), shares[0]) for chain in chains]
    marks = np.array(truths, float)
    ends = np.hstack([sample.limits for sample in binned])
    shown = np.stack([ends.min(1), ends.max(1)], 1)
    room = 0.05 * np.diff(shown)[:, 0]
    shown[:, 0] = np.where(marks < shown[:, 0], marks - room, shown[:, 0])
    shown[:, 1] = np.where(marks > shown[:, 1], marks + room, shown[:, 1])
    for axis, pair in enumerate(limits):
        shown[axis] = shown[axis] if pair is None else read_limits(pair, 1)[0]

    titled = len(chains) * (mass is not None and len(chains) <= _MOST_TITLES)
    figure, panels = make_panels(figure, len(axes), titled)
    for (row, column), ax in panels.items():
        for index, (sample, color) in enumerate(zip(binned, colors, strict=False)):
            fill = index == 0 if filled is None else filled
            if row != column:
                _draw_pair(ax, sample, [column, row], shares, color, fill)
            elif (text := _draw_column(ax, sample, row, mass, color, fill)) and titled:
                place = (
                    (0.5, 1),
                    (0, 4 + 11 * (titled - 1 - index)),
                    "axes fraction",
                    "offset points",
                )
                ink = color if titled > 1 else None
                ax.annotate(text, *place, ha="center", fontsize="small", color=ink)
        if np.isfinite(marks[column]):
            ax.axvline(marks[column], **_TRUTH)
        if row != column and np.isfinite(marks[row]):
            ax.axhline(marks[row], **_TRUTH)
    titles = [str(first.labels[axis]) if first.labels else f"x{axis + 1}" for axis in axes]
    label_panels(panels, shown, titles, labels)
    if first.name is not None:
        lines = [Line2D([], [], color=color, lw=4) for color in colors[: len(chains)]]
        named = [str(chain.name) for chain in chains]
        plain_legend(figure, lines, named, loc="upper right", frameon=False, fontsize="medium")
    if strays := sum(sample.strays for sample in binned):
        text = f"{strays:,} row{'s' * (strays > 1)} far outside this view"
        figure.text(0.005, 0.005, text, fontsize="x-small", color="0.35")
    return figure

"""The corner plot's triangle of axes, with their ticks and names."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, MaxNLocator, NullFormatter

from torchdensity.plot.style import PLAIN, Array

Panels = dict[tuple[int, int], Axes]  # by row and column


def make_panels(figure: Figure | None, dim: int, title_lines: int) -> tuple[Figure, Panels]:
    """Placed by hand: a layout engine would take longer than all the densities."""
    left, bottom, right, top = 0.85, 0.75, 0.25, 0.15 + 0.17 * title_lines  # inches
    if figure is None:
        from matplotlib import pyplot

        side = dim * float(np.clip(9 / dim, 1.25, 2.2))
        figure = pyplot.figure(figsize=(left + side + right, bottom + side + top))
    width, height = figure.bbox.width / figure.dpi, figure.bbox.height / figure.dpi
    spec = figure.add_gridspec(
        dim,
        dim,
        left=min(left / width, 0.3),
        bottom=min(bottom / height, 0.3),
        right=max(1 - right / width, 0.7),
        top=max(1 - top / height, 0.7),
        wspace=0.06,
        hspace=0.06,
    )
    places = [(row, column) for row in range(dim) for column in range(row + 1)]
    panels = {place: figure.add_subplot(spec[place]) for place in places}
    for (row, column), ax in panels.items():
        outer: dict[str, Any] = {"labelbottom": row == dim - 1, "labelleft": column == 0}
        ax.tick_params(direction="in", labelsize="small", length=3, **outer)
        # Names are placed only along the outer edges; finding room for the others takes time.
        for axis, named in zip((ax.xaxis, ax.yaxis), outer.values(), strict=True):
            if not named:
                axis.set_label_coords(0, 0)
    return figure, panels


def _ticks(low: float, high: float) -> tuple[Array, list[str], str]:
    """Their places, their text, and the power of ten that the text leaves out."""
    span = high - low
    for most in range(4, 9):
        ticks = np.array(MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high))
        ticks[np.abs(ticks) < 1e-9 * span] = 0
        # A label at an end would run into the next panel's, unless it is a lone 0.
        first = low + 0.08 * span * (ticks != 0)
        ticks = ticks[(ticks >= first) & (ticks <= high - 0.1 * span)]
        if len(ticks) >= 2:
            break
    power = math.floor(math.log10(max(abs(low), abs(high))))
    power = 0 if -3 <= power <= 4 else power
    texts = [f"{tick / 10.0**power:.12g}" for tick in ticks]
    unit = f" (\u00d7 1e{power})" if power else ""
    return ticks, [text.replace("-", "\u2212") for text in texts], unit.replace("-", "\u2212")


def label_panels(panels: Panels, limits: Array, names: list[str], labels: list[str | None]) -> None:
    """A column's label is typeset. Without one, its name is written as it stands."""
    scales = [_ticks(*ends) for ends in limits]
    for (row, column), ax in panels.items():
        ax.set_xlim(limits[column])
        ax.set_ylim(*(limits[row] if row != column else (0, 1.08 * max(ax.dataLim.y1, 1e-300))))
        sides = (ax.xaxis, column, row == len(names) - 1), (ax.yaxis, row, column == 0)
        for axis, index, outer in sides:
            ticks, texts, unit = scales[index]
            if axis is ax.yaxis and row == column:
                axis.set_ticks([])
            elif not outer:
                axis.set_major_locator(FixedLocator(ticks.tolist()))
                axis.set_major_formatter(NullFormatter())
            else:
                crowded = axis is ax.xaxis and sum(map(len, texts)) > 13
                axis.set_ticks(ticks, texts, rotation=40 * crowded)
                label = labels[index]
                axis.set_label_text((label or names[index]) + unit, **({} if label else PLAIN))
    figure = panels[0, 0].figure
    figure.align_xlabels([ax for (row, _), ax in panels.items() if row == len(names) - 1])
    figure.align_ylabels([ax for (_, column), ax in panels.items() if column == 0])

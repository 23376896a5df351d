"""Colours, sizes and labels. Users' names are never read as mathtext."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullFormatter

Array = np.ndarray
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_LEGEND = 20


def labelled_axes(ax: Axes | None, x_name: str, y_name: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set_xlabel(x_name, **_PLAIN)
    ax.set_ylabel(y_name, **_PLAIN)
    return ax


def plain_log_ticks(axis: Axis) -> None:
    """0.2, 0.5, 1, 2 in place of crowded powers of ten."""
    low, high = axis.get_data_interval()
    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def dot_area(count: int) -> float:
    return float(np.clip(6000 / count, 4, 20))


def class_colours(count: int) -> Array:
    if count > 20:
        return colormaps["turbo"](np.arange(count) * 0.618 % 1)
    return colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))


def plain_legend(ax: Axes, handles: list[Any], names: Sequence[str], **placement: Any) -> None:
    if len(handles) <= _MAX_LEGEND:
        # Named afterwards, since a legend may drop a label that starts with an underscore.
        legend = ax.legend(
            handles,
            ["?"] * len(handles),
            ncols=-(-len(handles) // 10),
            fontsize="small",
            **placement,
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=name, **_PLAIN)

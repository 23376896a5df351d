"""Colours, sizes and labels. Users' names are never read as mathtext."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

Array = np.ndarray
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_MAX_LEGEND = 20


def as_float64(tensor: torch.Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()


def labelled_axes(ax: Axes | None, x_name: str, y_name: str) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set_xlabel(x_name, **PLAIN)
    ax.set_ylabel(y_name, **PLAIN)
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


def tints(color: Any, count: int) -> Array:
    """(count, 4): one colour, from faint to strong, which lets what lies beneath show through."""
    return np.array([(*to_rgb(color), alpha) for alpha in np.linspace(0.65, 0.25, count)[::-1]])


def note_strays(ax: Axes, count: int, share: float = 0.0) -> None:
    """Say what the default limits leave out: a count of rows, or failing that a share."""
    if count or share:
        amount = f"{count:,} row{'s' * (count > 1)}" if count else f"{100 * share:.2g}% of the data"
        earlier = sum(text.get_gid() == "strays" for text in ax.texts)
        ax.annotate(
            f"{amount} outside this view",
            (0, 1),
            (4, -4 - 10 * earlier),
            "axes fraction",
            "offset points",
            va="top",
            fontsize="x-small",
            color="0.35",
            gid="strays",
        )


def name_lines(ax: Axes, **placement: Any) -> None:
    """A legend of the lines that were given a label."""
    lines = [line for line in ax.lines if not str(line.get_label()).startswith("_child")]
    plain_legend(ax, lines, [str(line.get_label()) for line in lines], **placement)


def plain_legend(
    ax: Axes | Figure, handles: list[Any], names: Sequence[str], **placement: Any
) -> None:
    if len(handles) <= _MAX_LEGEND:
        # Named afterwards, since a legend may drop a label that starts with an underscore.
        legend = ax.legend(
            handles,
            ["?"] * len(handles),
            ncols=-(-len(handles) // 10),
            **{"fontsize": "small", "title_fontsize": "small", **placement},
        )
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set(text=name, **PLAIN)

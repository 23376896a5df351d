"""Turning the ``bins`` and ``range`` arguments, and the data, into axes."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.tensors import as_array, as_float_tensor
from torchdensity.binning.axes import (
    MAX_LISTED_BINS,
    Axis,
    EvenAxis,
    ListedAxis,
    narrowest_width,
)
from torchdensity.binning.grid import Grid, extent
from torchdensity.binning.rounding import whole_bins
from torchdensity.binning.rules import RULES, bin_count

Bins = int | str | ListedAxis
Limits = tuple[Any, Any] | None
_MAX_BINS = 2**48
_LONGEST_KEY = 256
_GRIDS_KEPT = 64
_fixed_grids: dict[Any, Grid] = {}


def _is_single(value: Any) -> bool:
    return isinstance(value, str) or not hasattr(value, "__len__") or not getattr(value, "ndim", 1)


def _read_axis_bins(bins: Any) -> Bins:
    if isinstance(bins, str):
        if bins not in RULES:
            raise ValueError(f"bins: unknown rule {bins!r}; choose from {', '.join(RULES)}")
        return bins
    if not _is_single(bins):
        edges = as_float_tensor(bins, "bins").numpy(force=True)
        return ListedAxis(edges.astype(np.float64))
    count = bins.item() if hasattr(bins, "item") else bins
    if isinstance(count, bool) or not isinstance(count, int):
        raise TypeError(f"bins must be a whole number, a rule's name or edges, got {bins!r}")
    if not 1 <= count <= _MAX_BINS:
        raise ValueError(f"bins must be from 1 to {_MAX_BINS:,} on an axis, got {count}")
    return count


def _read_bins(bins: Any, dim: int) -> list[Bins]:
    if not _is_single(bins) and len(bins) == dim:
        return [_read_axis_bins(entry) for entry in bins]
    if _is_single(bins) or all(_is_single(b) and not isinstance(b, str) for b in bins):
        return [_read_axis_bins(bins)] * dim
    raise ValueError(f"bins has {len(bins)} entries, but the data has {dim} features")


def _read_axis_limits(limits: Any) -> Limits:
    if limits is None:
        return None
    pair = [] if _is_single(limits) else [v.item() if torch.is_tensor(v) else v for v in limits]
    if len(pair) != 2 or not all(isinstance(value, numbers.Real) for value in pair):
        raise TypeError(f"range must be (low, high), or that or None for each axis, got {limits!r}")
    if not 0 <= float(pair[1]) - float(pair[0]) < math.inf:
        raise ValueError(f"range must be finite, with low before high, got {limits!r}")
    return pair[0], pair[1]


def _read_limits(limits: Any, dim: int) -> list[Limits]:
    if _is_single(limits) or any(_is_single(entry) and entry is not None for entry in limits):
        return [_read_axis_limits(limits)] * dim
    if len(limits) != dim:
        raise ValueError(f"range has {len(limits)} entries, but the data has {dim} features")
    return [_read_axis_limits(entry) for entry in limits]


def _read(bins: Any, limits: Any, dim: int) -> list[tuple[Bins, Limits]]:
    requests = list(zip(_read_bins(bins, dim), _read_limits(limits, dim), strict=True))
    for index, (axis_bins, axis_limits) in enumerate(requests):
        if isinstance(axis_bins, ListedAxis) and axis_limits is not None:
            raise ValueError(f"axis {index} has both edges and a range; set its range to None")
    return requests


def _widened(low: Any, high: Any, from_data: bool = False) -> tuple[Any, Any]:
    """Equal ends move out by a half, as in NumPy; so do the data's if only rounding parts them."""
    if low < high and not (from_data and high - low < narrowest_width(low, high)):
        return low, high
    margin = max(0.5, 2**20 * narrowest_width(float(low)))
    return float(low) - margin, float(high) + margin


def _closed_axis(count: int, low: Any, high: Any, grows: bool) -> Axis:
    # NumPy spaces the edges in float32 if that is the type of the range.
    single = isinstance(low, np.float32) or isinstance(high, np.float32)
    if single and count <= MAX_LISTED_BINS:
        return ListedAxis(np.linspace(low, high, count + 1).astype(np.float64))
    low, high = float(low), float(high)
    return EvenAxis(low, (high - low) / count, 0, count, grows, count, high)


def fixed_axes(bins: Any, limits: Any, dim: int) -> list[Axis]:
    """Axes that owe nothing to the data."""
    axes: list[Axis] = []
    for axis_bins, axis_limits in _read(bins, limits, dim):
        if isinstance(axis_bins, ListedAxis):
            axes.append(axis_bins)
        elif isinstance(axis_bins, str) or axis_limits is None:
            raise ValueError("bins must be edges, or a number of bins together with a range")
        else:
            axes.append(_closed_axis(axis_bins, *_widened(*axis_limits), grows=False))
    return axes


def _key(value: Any) -> Any:
    """Plain numbers in nested lists, made hashable. Anything else raises TypeError."""
    kind = type(value)
    if kind is int or value is None:
        return value
    if kind is float:
        return value, kind  # 2.0 equals 2, but is not a number of bins.
    if (kind is tuple or kind is list) and len(value) <= _LONGEST_KEY:
        return tuple([_key(item) for item in value])
    raise TypeError


def fitted_grid(bins: Any, limits: Any, points: Tensor, streaming: bool) -> Grid:
    """A grid that owes nothing to the data is kept: making it outlasts counting a small batch."""
    try:
        key = _key(bins), _key(limits), points.shape[1]
    except TypeError:
        return Grid(_fitted_axes(bins, limits, points, streaming))
    if (grid := _fixed_grids.get(key)) is None:
        grid = Grid(_fitted_axes(bins, limits, points, streaming))
        if not any(axis.grows for axis in grid.axes):
            if len(_fixed_grids) >= _GRIDS_KEPT:
                _fixed_grids.clear()
            _fixed_grids[key] = grid
    return grid


def _fitted_axes(bins: Any, limits: Any, points: Tensor, streaming: bool) -> list[Axis]:
    """Axes for (N, D) points. One with no range spans them; in a stream, its last bin is half-open."""
    axes: list[Axis] = []
    spans = None
    for index, (axis_bins, axis_limits) in enumerate(_read(bins, limits, points.shape[1])):
        if isinstance(axis_bins, ListedAxis):
            axes.append(axis_bins)
            continue
        grows = axis_limits is None
        if axis_limits is None:
            spans = spans or extent(points)
            axis_limits = spans[index]
        low, high = _widened(axis_limits[0], axis_limits[1], from_data=grows)
        if math.isinf(float(high) - float(low)):
            raise ValueError(f"X spans more than float64 holds on axis {index}; rescale it")
        if isinstance(axis_bins, str):
            spans, column = spans or extent(points), as_array(points[:, index])
            axis_bins = bin_count(axis_bins, column, spans[index], float(low), float(high))
            axis_bins, low, high = whole_bins(column, axis_bins, low, high, not grows)
        if grows and streaming:
            axis = EvenAxis(low, (high - low) / axis_bins, 0, axis_bins, grows)
            axes.append(axis.covering(*axis_limits))
        else:
            axes.append(_closed_axis(axis_bins, low, high, grows))
    return axes


def grown_axes(axes: Sequence[Axis], points: Tensor) -> tuple[list[Axis], list[int]]:
    """The axes with room for the points where they may grow, and how many bins each gained below."""
    grown, offsets = list(axes), [0] * len(axes)
    if len(points) and any(axis.grows for axis in axes):
        for index, (axis, limits) in enumerate(zip(axes, extent(points), strict=True)):
            if isinstance(axis, EvenAxis) and axis.grows:
                grown[index] = wider = axis.covering(*limits)
                offsets[index] = axis.first - wider.first
    return grown, offsets

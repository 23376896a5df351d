"""Binning points in plain torch, on any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchdensity._runtime.tensors import widest_float
from torchdensity._runtime.upstream import is_transformed
from torchdensity.binning.axes import Axes, Axis, EvenAxis

_CPU_VALUES = 2**18
_DEVICE_VALUES = 2**25
_MOST_LISTED = 2**17


def _bins(values: Tensor, axis: Axis) -> Tensor:
    """Each value's bin; one outside the axis, or NaN, gets a number that no bin has."""
    if not isinstance(axis, EvenAxis):
        thresholds = axis.thresholds(torch.arange(axis.count + 1, device=values.device))
        return torch.searchsorted(thresholds, values.nan_to_num(-math.inf), right=True) - 1
    guess = ((values - axis.origin) / axis.width).floor() - axis.first
    guess = guess.nan_to_num(-1.0).clamp(-1, axis.count)
    below, above = values < axis.thresholds(guess), values >= axis.thresholds(guess + 1)
    return guess.long() - below.long() + above.long()


def _searchable(axes: Axes, like: Tensor) -> tuple[Tensor, Tensor]:
    """Each axis's thresholds, and what falling after each adds to one more than the cell's number."""
    longest = max(axis.count for axis in axes)
    thresholds = torch.full((len(axes), longest + 1), math.inf, dtype=torch.float64, device="cpu")
    # One value outside outweighs all the others.
    addends = torch.full((len(axes), longest + 2), -axes.size, device="cpu")
    stride = axes.size
    for row, axis in enumerate(axes):
        bins, stride = torch.arange(axis.count + 1, device="cpu"), stride // axis.count
        thresholds[row, : axis.count + 1] = axis.thresholds(bins)
        addends[row, 1 : axis.count + 1] = bins[:-1] * stride + (row == 0)
    # Rounded up, they part float32 values exactly as they did.
    rounded = thresholds.to(like.dtype)
    rounded = torch.where(rounded < thresholds, rounded.nextafter(rounded + math.inf), rounded)
    return rounded.to(like.device), addends.to(like.device)


def _places(points: Tensor, axes: Axes) -> Tensor:
    """One more than each point's cell, or 0. A search takes five operations, however many the axes."""
    listed = len(axes) * max(axis.count for axis in axes)
    if listed > _MOST_LISTED or len(axes) * axes.size >= 2**62 or is_transformed():
        return _computed_cells(points, axes) + 1
    if (key := (points.device, points.dtype)) not in axes.searchable:
        axes.searchable[key] = _searchable(axes, points)
    thresholds, addends = axes.searchable[key]
    found = torch.searchsorted(thresholds, points.T.contiguous(), right=True)
    return addends.gather(1, found).sum(0).clamp_min_(0)


def _computed_cells(points: Tensor, axes: Sequence[Axis]) -> Tensor:
    cells = torch.zeros_like(points[:, 0], dtype=torch.int64)
    outside = torch.zeros_like(cells, dtype=torch.bool)
    for values, axis in zip(points.unbind(1), axes, strict=True):
        bins = _bins(values.to(widest_float(points.device)).contiguous(), axis)
        outside = outside | (bins < 0) | (bins >= axis.count)
        cells = cells * axis.count + bins
    return cells.masked_fill(outside, -1)


def _rows_at_once(points: Tensor) -> int:
    return max((_CPU_VALUES if points.is_cpu else _DEVICE_VALUES) // points.shape[1], 1024)


def extent(points: Tensor) -> list[list[float]]:
    """Each column's least and greatest value. The least is NaN if any is."""
    return torch.stack(points.aminmax(dim=0)).tolist()


def locate(points: Tensor, axes: Axes) -> Tensor:
    """Each point's row-major cell, or -1."""
    return torch.cat([_places(chunk, axes) for chunk in points.split(_rows_at_once(points))]) - 1


def count(points: Tensor, weights: Tensor | None, axes: Axes) -> tuple[Tensor, Tensor]:
    """The total in each cell, and outside the grid."""
    each = points.new_ones(1, dtype=torch.int64).expand(len(points)) if weights is None else weights
    totals = each.new_zeros(1 + axes.size)
    rows = _rows_at_once(points)
    for chunk, amounts in zip(points.split(rows), each.split(rows), strict=True):
        totals.index_add_(0, _places(chunk, axes), amounts)
    return totals[1:], totals[0]

"""Binning points in plain torch, on any device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchdensity._runtime.tensors import widest_float
from torchdensity.binning.axes import Axes, Axis, EvenAxis

_CPU_ROWS = 2**17
_DEVICE_ROWS = 2**24


def _bins(values: Tensor, axis: Axis) -> Tensor:
    """Each value's bin; one outside the axis, or NaN, gets a number that no bin has."""
    if not isinstance(axis, EvenAxis):
        thresholds = axis.thresholds(torch.arange(axis.count + 1, device=values.device))
        return torch.searchsorted(thresholds, values.nan_to_num(-math.inf), right=True) - 1
    guess = ((values - axis.origin) / axis.width).floor() - axis.first
    guess = guess.nan_to_num(-1.0).clamp(-1, axis.count)
    below, above = values < axis.thresholds(guess), values >= axis.thresholds(guess + 1)
    return guess.long() - below.long() + above.long()


def _cells(points: Tensor, axes: Sequence[Axis]) -> Tensor:
    cells = torch.zeros_like(points[:, 0], dtype=torch.int64)
    outside = torch.zeros_like(cells, dtype=torch.bool)
    for values, axis in zip(points.unbind(1), axes, strict=True):
        bins = _bins(values.to(widest_float(points.device)).contiguous(), axis)
        outside = outside | (bins < 0) | (bins >= axis.count)
        cells = cells * axis.count + bins
    return cells.masked_fill(outside, -1)


def _rows_at_once(points: Tensor) -> int:
    return _CPU_ROWS if points.is_cpu else _DEVICE_ROWS


def extent(points: Tensor) -> list[list[float]]:
    """Each column's least and greatest value. The least is NaN if any is."""
    return torch.stack([points.amin(0), points.amax(0)]).tolist()


def locate(points: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Each point's row-major cell, or -1."""
    return torch.cat([_cells(chunk, axes) for chunk in points.split(_rows_at_once(points))])


def count(points: Tensor, weights: Tensor | None, axes: Axes) -> tuple[Tensor, float]:
    """The total in each cell, and outside the grid."""
    each = points.new_ones(1, dtype=torch.int64).expand(len(points)) if weights is None else weights
    totals = each.new_zeros(1 + axes.size)
    rows = _rows_at_once(points)
    for chunk, amounts in zip(points.split(rows), each.split(rows), strict=True):
        totals.index_add_(0, _cells(chunk, axes) + 1, amounts)
    return totals[1:].clone(), totals[0].item()

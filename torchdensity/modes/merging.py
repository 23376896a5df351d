"""Deciding which end points are the same mode, in memory linear in their number."""

import math

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.dispatch import choose_backend
from torchdensity._engine.nearest import nearest
from torchdensity._model.mixture import Mixture
from torchdensity.modes.climbing import LEVEL_SLOPE

_BLOCK = 1024
_RIDGE_REACH = 1.5
_RIDGE_NEIGHBOURS = 7


def in_bandwidths(mixture: Mixture, points: Tensor) -> Tensor:
    """Wide coordinates whose distances are in bandwidths; a periodic axis becomes a circle."""
    metric, offsets = mixture.metric[0], points.to(mixture.metric.dtype) - mixture.centres[0, 0]
    if metric.ndim == 2:
        return offsets @ metric.T
    scaled, widths, circles = offsets / metric, metric.expand(points.shape[1]), []
    for d, axis in enumerate(mixture.axes):
        if axis.period is not None:
            radius = axis.period / (2 * math.pi * widths[d])
            angle = scaled[:, d] / radius
            scaled[:, d] = radius * angle.cos()
            circles.append(radius * angle.sin()[:, None])
    return torch.cat([scaled, *circles], 1) if circles else scaled


def closest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    distances, rows = nearest(points[None], centres[None], 1, checked=True)
    return distances[0, :, 0], rows[0, :, 0]


def components(count: int, one: Tensor, other: Tensor) -> Tensor:
    """Each node's component, given links (L,) between nodes. They are numbered by first node."""
    like = one.new_empty(0, dtype=torch.float32)
    loops = choose_backend("modes.{}_graph", like, 200 * len(one)).loops
    return loops.components(count, one, other)  # type: ignore[no-any-return]


def suppress(points: Tensor, radius: float) -> Tensor:
    """Going down the rows, keep each that no kept row lies within ``radius`` of; returns their numbers."""
    remaining, kept = torch.arange(len(points), device=points.device), []
    while len(remaining):
        block, remaining = remaining[:_BLOCK], remaining[_BLOCK:]
        centred = points[block] - points[block[0]]
        # The product form is exact enough unless the points are spread very widely.
        mode = (
            "use_mm_for_euclid_dist"
            if centred.abs().max() < 1e4 * radius and centred.dtype == torch.float64
            else "donot_use_mm_for_euclid_dist"
        )
        far = (torch.cdist(centred, centred, compute_mode=mode) > radius).cpu().numpy()
        alive = np.ones(len(block), bool)
        for i in range(len(block)):
            if alive[i]:
                alive[i + 1 :] &= far[i, i + 1 :]
        kept.append(block[torch.from_numpy(alive).to(block.device)])
        if len(remaining):
            remaining = remaining[closest(points[remaining], points[kept[-1]])[0] > radius]
    return torch.cat(kept) if kept else remaining


def strongest_first(strength: Tensor, points: Tensor, width: float) -> Tensor:
    """Ties go to the larger coordinates, as in scikit-learn; rounding noise decides nothing."""
    keys = (points.cpu().double() / width).round(decimals=7).numpy().T[:8][::-1]
    return torch.from_numpy(np.lexsort((*keys, strength.cpu().numpy()))[::-1].copy()).to(
        points.device
    )


def join_ridges(points: Tensor, strength: Tensor) -> Tensor:
    """For each of the modes, strongest first, the first one on the same level ridge."""
    groups = torch.arange(len(points), device=points.device)
    if len(points) < 2:
        return groups
    distances, rows = (
        v[0]
        for v in nearest(
            points[None], points[None], min(_RIDGE_NEIGHBOURS, len(points)), checked=True
        )
    )
    linked = (distances < _RIDGE_REACH) & (
        (strength[rows] - strength[:, None]).abs() < 2 * _RIDGE_REACH * LEVEL_SLOPE
    )
    one, other = linked.nonzero()[:, 0], rows[linked]
    while (groups[one] != groups[other]).any():
        lower = torch.minimum(groups[one], groups[other])
        groups = groups.scatter_reduce(
            0, torch.cat([groups[one], groups[other]]), lower.repeat(2), "amin"
        )
        while (groups[groups] != groups).any():
            groups = groups[groups]
    return groups

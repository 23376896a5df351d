"""Deciding which end points are the same mode, in memory linear in their number."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.dispatch import choose_backend
from torchdensity._engine.index import Index
from torchdensity.modes.landscape import Climb, Landscape
from torchdensity.modes.polishing import LEVEL_SLOPE

_BLOCK = 1024
_FEW_TERMS = 2**17  # are quicker to add up than an index is to build
_SAME_MODE = 0.5  # in bandwidths
_RIDGE_REACH = 1.5
_RIDGE_NEIGHBOURS = 7


class Modes(NamedTuple):
    centres: Tensor  # (K, D), strongest first
    anchors: Tensor  # (A, D): the centres, and lesser modes that belong to their clusters
    anchor_labels: Tensor  # (A,); -1 for a mode in no cluster


def closest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's distance to the nearest of the centres, and which that is."""
    few = points.numel() * len(centres) < _FEW_TERMS and points.dtype == torch.float64
    if few and (backend := choose_backend("modes.{}_small", points, 0)).name == "numba":
        return backend.loops.closest(points, centres)
    distances, rows = Index(centres[None], checked=True).nearest(points, 1)
    return distances[:, 0], rows[:, 0]


def components(count: int, one: Tensor, other: Tensor) -> Tensor:
    """Each node's component, given links (L,) between nodes. They are numbered by first node."""
    like = one.new_empty(0, dtype=torch.float32)
    loops = choose_backend("modes.{}_graph", like, 200 * len(one)).loops
    return loops.components(count, one, other)


def first_of_each(labels: Tensor) -> Tensor:
    """The first place at which each of 0, 1, 2, ... stands, given that they arrive in that order."""
    highest = torch.nn.functional.pad(labels.cummax(0).values, (1, 0), value=-1)
    return highest.diff().nonzero()[:, 0]


def suppress(points: Tensor, radius: float) -> Tensor:
    """Going down the rows, keep each that no kept row lies within ``radius`` of; returns their numbers."""
    leaders = choose_backend("modes.{}_small", points, 0).loops.leaders
    if 0 < len(points) <= _BLOCK:
        return leaders(points, radius)
    remaining, kept = torch.arange(len(points), device=points.device), []
    while len(remaining):
        block, remaining = remaining[:_BLOCK], remaining[_BLOCK:]
        kept.append(block[leaders(points[block], radius)])
        if len(remaining):
            remaining = remaining[closest(points[remaining], points[kept[-1]])[0] > radius]
    return torch.cat(kept) if kept else remaining


def _strongest_first(landscape: Landscape, stops: Climb) -> Tensor:
    """The usable stops. Ties go to the larger coordinates, as in scikit-learn, and never to rounding."""
    strength = stops.strength.numpy(force=True)
    rows = (stops.settled.numpy(force=True) & (strength > -np.inf)).nonzero()[0]
    if landscape.flat:
        # Counts come back through a logarithm, so equal ones need rounding to compare equal.
        counted = landscape.weights is None
        strength = np.rint(np.exp(strength) / 2) if counted else strength.round(5)
    width = np.abs(landscape.bandwidth.factor.numpy(force=True)).max()
    keys = np.rint(stops.ends.numpy(force=True).T[7::-1, rows] * (1e7 / np.float64(width)))
    order = np.lexsort((*keys, strength[rows]))[::-1]
    return torch.from_numpy(rows[order]).to(stops.ends.device)


def _ridges(points: Tensor, strength: Tensor) -> Tensor:
    """For modes that come strongest first, the level ridge that each is on."""
    count = len(points)
    distances, rows = Index(points[None], checked=True).nearest(
        points, min(_RIDGE_NEIGHBOURS, count)
    )
    level = (strength[rows] - strength[:, None]).abs() < 2 * _RIDGE_REACH * LEVEL_SLOPE
    one, place = ((distances < _RIDGE_REACH) & level).nonzero(as_tuple=True)
    return components(count, one, rows[one, place])


def distinct_modes(landscape: Landscape, stops: Climb) -> Modes:
    """Only stops that settled, within reach of the data, can be modes."""
    order = _strongest_first(landscape, stops)
    scaled = landscape.scaled(stops.ends.index_select(0, order))
    kept = suppress(scaled, 1.0 if landscape.flat else _SAME_MODE)
    rows = order.index_select(0, kept)
    anchors = stops.ends.index_select(0, rows)
    if landscape.flat or len(kept) < 2:
        return Modes(anchors, anchors, torch.arange(len(kept), device=kept.device))
    labels = _ridges(scaled[kept], stops.strength[rows])
    return Modes(anchors[first_of_each(labels)], anchors, labels)

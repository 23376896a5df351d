"""The distinct rows of the data, and their nearest neighbours."""

import functools

import torch
from torch import Tensor

from torchdensity._engine.index import Index
from torchdensity._runtime.tensors import as_array, widest_float
from torchdensity._selection.guards import group_equal_rows
from torchdensity.modes.landscape import Landscape
from torchdensity.modes.sharing import shuffled

_NEIGHBOURS = 10
_SIZEABLE = 8


def distinct_rows(data: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """One row number for each distinct row of positive weight, its whole weight, and its repeats.

    They come in a random order, so the first so many are a sample.
    """
    rows = torch.arange(len(data), device=data.device)
    masses = data.new_ones(len(data), dtype=widest_float(data.device))
    if weights is not None:
        rows = rows[weights > 0]
        masses = (weights[rows] / weights.max()).to(masses.dtype)
    repeats = torch.ones_like(rows)
    if (copies := group_equal_rows(as_array(data[rows]))) is not None:
        members, of_row = (torch.from_numpy(part).to(data.device) for part in copies)
        rows, repeats = rows[members], of_row.bincount()
        masses = masses.new_zeros(len(rows)).index_add_(0, of_row, masses)
    order = shuffled(len(rows), data.device)
    return rows[order], masses[order], repeats[order]


class Crowd:
    """Copies of a row would fill its neighbourhood and hide what lies around, so they count once.

    ``masses`` are relative to the typical distinct row's.
    """

    def __init__(self, landscape: Landscape) -> None:
        self.landscape = landscape
        self.rows, masses, _ = distinct_rows(landscape.data, landscape.weights)
        self.masses = masses / masses.median()
        self.neighbours = min(_NEIGHBOURS, max(1, len(masses) // 6))
        self.sizeable = min(_SIZEABLE, max(2, len(masses) // 8))

    @functools.cached_property
    def places(self) -> Tensor:
        return self.place(self.landscape.data[self.rows])

    def place(self, points: Tensor) -> Tensor:
        return self.landscape.scaled(points).to(self.landscape.data.dtype)

    @functools.cached_property
    def _index(self) -> Index:
        return Index(self.places[None], checked=True)

    def around(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Distances and positions in the crowd (M, k) of the nearest rows but for the very nearest."""
        count = min(self.neighbours + 1, len(self.rows))
        distances, found = self._index.nearest(places, count)
        return distances[:, min(1, count - 1) :], found[:, min(1, count - 1) :]

    def mean_of(self, points: Tensor, found: Tensor) -> Tensor:
        """Of those rows around each point, taken the short way round a period."""
        landscape, total = self.landscape, torch.zeros_like(points)
        periods = points.new_tensor([axis.period or 0 for axis in landscape.space.axes])
        for column in self.rows[found].unbind(1):
            offsets = landscape.data[column] - points
            if landscape.space.periodic:
                offsets -= torch.where(periods > 0, (offsets / periods).round() * periods, 0)
            total += offsets
        means = landscape.fold(points + total / found.shape[1])
        # Opposite directions have no mean.
        return torch.where(means.isfinite(), means, points)

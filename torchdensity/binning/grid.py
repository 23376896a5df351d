"""Numbering the cells of a grid, and finding the cell of each point."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.dispatch import choose_backend, report
from torchdensity._runtime.tensors import check_points
from torchdensity._runtime.upstream import is_transformed
from torchdensity.binning import torch_loops as torch_bins
from torchdensity.binning.axes import Axes, Axis

# Left where it was computed, since reading it from a device makes the host wait.
Scalar = Tensor | np.generic

# The compiled loop numbers cells in float64.
_WORD = 2**52
# What binning one value costs on the torch back end, in the units of choose_backend.
_WORK_PER_VALUE = 25


def _loops(points: Tensor, cells: int) -> ModuleType:
    if is_transformed():
        return torch_bins
    work, variant = points.numel() * _WORK_PER_VALUE, (min(points.shape[1], 5),)
    backend = choose_backend("binning.{}_loops", points, work, variant)
    report(backend.name, "bins", points.shape[0], cells)
    return backend.loops


def extremes(points: Tensor) -> list[list[float]]:
    """The columns' least values, NaN where there is any, and their greatest."""
    return _loops(points, 1).extent(points)


def extent(points: Tensor) -> list[tuple[float, float]]:
    """Each column's least and greatest value; NaN and infinity are refused."""
    lows, highs = extremes(points)
    if not all(map(math.isfinite, lows + highs)):
        check_points(points, "X")
    return list(zip(lows, highs, strict=True))


class Grid:
    """A cell's number is its row-major position, split into words if one integer cannot hold it."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes = list(axes)
        self.shape = tuple(axis.count for axis in axes)
        self.size = math.prod(self.shape)
        starts, size = [0], 1
        for index, count in enumerate(self.shape):
            size *= count
            if size > _WORD:
                starts.append(index)
                size = count
        self.words = [slice(*pair) for pair in zip(starts, [*starts[1:], len(axes)], strict=True)]

    @functools.cached_property
    def _parts(self) -> list[Axes]:
        return [Axes(self.axes[word]) for word in self.words]

    def locate(self, points: Tensor) -> Tensor:
        """(N, D) points -> (N, W) cells. Outside the grid, or for NaN, some word is -1."""
        loops = _loops(points, self.size)
        if len(self.words) == 1:
            return loops.locate(points, self._parts[0]).unsqueeze(1)
        parts = zip(self.words, self._parts, strict=True)
        return torch.stack([loops.locate(points[:, word], axes) for word, axes in parts], 1)

    def count(self, points: Tensor, weights: Tensor | None) -> tuple[Tensor, Scalar]:
        """(size,) totals in the cells, and the total of the points outside."""
        return _loops(points, self.size).count(points, weights, self._parts[0])

    def bins(self, cells: Tensor) -> Iterator[Tensor]:
        """(K, W) cells -> their (K,) bins on each axis in turn."""
        for numbers, word in zip(cells.unbind(1), self.words, strict=True):
            stride = math.prod(self.shape[word])
            for count in self.shape[word]:
                stride //= count
                yield numbers // stride % count

    def cells(self, bins: Iterable[Tensor]) -> Tensor:
        """The inverse of :meth:`bins`."""
        columns, words = iter(bins), []
        for word in self.words:
            numbers = next(columns)
            for count in self.shape[word][1:]:
                numbers = numbers * count + next(columns)
            words.append(numbers)
        return torch.stack(words, 1)

    def sides(self, cells: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The cells' low and high edges on each axis in turn."""
        for axis, bins in zip(self.axes, self.bins(cells), strict=True):
            yield axis.edges_at(bins), axis.edges_at(bins + 1)

    def draw(self, cells: Tensor, dtype: torch.dtype, generator: torch.Generator | None) -> Tensor:
        """(K, D) points, each uniform in its cell."""
        columns = []
        for axis, bins in zip(self.axes, self.bins(cells), strict=True):
            low, high = axis.thresholds(bins), axis.thresholds(bins + 1)
            share = torch.empty_like(low).uniform_(generator=generator)
            values = low.lerp(high, share).to(dtype)
            # Rounding may have carried a value into the next bin, where the density can be zero.
            far = values.new_tensor(math.inf)
            values = torch.where(values < low, values.nextafter(far), values)
            columns.append(torch.where(values >= high, values.nextafter(-far), values))
        return torch.stack(columns, 1)


class CellIndex:
    """Ranks (K, W) cells among the distinct ones, in order, and looks others up."""

    def __init__(self, cells: Tensor) -> None:
        first, self.ranks = cells[:, 0].unique(return_inverse=True)
        self._first, self._later, self.count = first, [], len(first)
        # Word by word, since torch.unique over whole rows is far slower.
        for word in cells.unbind(1)[1:]:
            values, ranks = word.unique(return_inverse=True)
            pairs, self.ranks = (self.ranks * len(values) + ranks).unique(return_inverse=True)
            self._later.append((values, pairs))
            self.count = len(pairs)

    def find(self, cells: Tensor) -> Tensor:
        """Each cell's rank, or -1 if it is not among them."""
        ranks = _position(self._first, cells[:, 0])
        for (values, pairs), word in zip(self._later, cells.unbind(1)[1:], strict=True):
            place = _position(values, word)
            ranks = _position(pairs, torch.where(place < 0, -1, ranks * len(values) + place))
        return ranks


def _position(ordered: Tensor, values: Tensor) -> Tensor:
    if len(ordered) == 0:
        return torch.full_like(values, -1)
    place = torch.searchsorted(ordered, values.contiguous()).clamp(max=len(ordered) - 1)
    return torch.where(ordered[place] == values, place, -1)

"""The totals in a grid's cells: one for every cell, or only for the occupied ones."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._runtime.tensors import all_finite, moved, widest_float
from torchdensity._runtime.upstream import is_transformed
from torchdensity.binning.grid import CellIndex, Grid, Scalar

_ALWAYS_DENSE = 2**20
_DENSE_CELLS_PER_POINT = 4
_FEW_CELLS = 2**14


class Tally(NamedTuple):
    """Totals are int64, or float64 once there are weights."""

    grid: Grid
    totals: Tensor  # (size,), or (K,) beside cells
    cells: Tensor | None = None  # (K, W); a cell may appear more than once

    def occupied(self) -> tuple[Tensor, Tensor]:
        """The distinct cells with a positive total, in order, and those totals."""
        if self.cells is None:
            cells = self.totals.nonzero()
            return cells, self.totals[cells[:, 0]]
        index = CellIndex(self.cells)
        cells = self.cells.new_empty(index.count, self.cells.shape[1])
        cells[index.ranks] = self.cells
        totals = self.totals.new_zeros(index.count).index_add_(0, index.ranks, self.totals)
        return cells[totals > 0], totals[totals > 0]

    def check(self, dim: int) -> None:
        """Refuse saved parts that do not belong together."""
        rows = self.grid.size if self.cells is None else len(self.cells)
        fits = self.cells is None or self.cells.shape[1:] == (len(self.grid.words),)
        if not (fits and len(self.grid.axes) == dim and self.totals.shape == (rows,)):
            raise ValueError("the saved counts do not match the saved bins")
        if not ((self.totals >= 0) & (self.totals < math.inf)).all():
            raise ValueError("the saved counts must be finite and non-negative")

    def to(self, device: torch.device) -> "Tally":
        cells = None if self.cells is None else self.cells.to(device)
        return Tally(
            self.grid,
            moved(
                self.totals,
                device,
                widest_float(device) if self.totals.is_floating_point() else self.totals.dtype,
            ),
            cells,
        )

    def sparse(self) -> "Tally":
        cells, totals = self.occupied()
        return Tally(self.grid, totals, cells)

    def dense(self) -> "Tally":
        if self.cells is None:
            return self
        zeros = self.totals.new_zeros(self.grid.size)
        return Tally(self.grid, zeros.index_add_(0, self.cells[:, 0], self.totals))

    def stored(self) -> "Tally":
        """In the form worth keeping."""
        if self.cells is None:
            return self
        if self.grid.size <= max(_ALWAYS_DENSE, 2 * len(self.cells)):
            return self.dense()
        return self.sparse()

    def within(self, grid: Grid, offsets: Sequence[int]) -> "Tally":
        """The same totals in a grid that has ``offsets`` more bins below, and any number above."""
        if grid.shape == self.grid.shape:
            return self._replace(grid=grid)
        cells, totals = self.occupied()
        shifted = (bins + by for bins, by in zip(self.grid.bins(cells), offsets, strict=True))
        return Tally(grid, totals, grid.cells(shifted))

    def add_to(self, totals: Tensor) -> Tensor:
        """Add to a dense tally's totals, in place if their type allows."""
        dtype = torch.promote_types(totals.dtype, self.totals.dtype)
        totals, own = totals.to(dtype, copy=totals.is_inference()), self.totals.to(dtype)
        return (
            totals.add_(own) if self.cells is None else totals.index_add_(0, self.cells[:, 0], own)
        )


def tally_points(grid: Grid, points: Tensor, weights: Tensor | None) -> tuple[Tally, Scalar]:
    """The tally of (N, D) points, and the total of those outside the grid."""
    if grid.size <= _DENSE_CELLS_PER_POINT * points.shape[0] + _FEW_CELLS:
        totals, outside = grid.count(points, weights)
        return Tally(grid, totals), outside
    cells = grid.locate(points)
    inside = (cells >= 0).all(1)
    each = cells.new_ones(len(cells)) if weights is None else weights
    # Those outside stay in the list, with nothing to add.
    return Tally(grid, each * inside, cells.clamp_min(0)), (each * ~inside).sum()


class Heights:
    """The log density in each cell of a tally, ready for scoring and sampling."""

    def __init__(self, tally: Tally) -> None:
        self.grid = tally.grid
        self.cells, totals = tally.occupied()
        totals = totals.to(widest_float(totals.device))
        self._cumulative = totals.cumsum(0)
        heights = totals.log() - totals.sum().log()
        for low, high in self.grid.sides(self.cells):
            heights -= (high - low).log()
        self._index = None if tally.cells is None else CellIndex(self.cells)
        positions = self.grid.size if self._index is None else self._index.count
        # One spare entry at the end answers for position -1.
        self._heights = heights.new_full((positions + 1,), -math.inf)
        self._heights[self.cells[:, 0] if self._index is None else self._index.ranks] = heights

    def at(self, points: Tensor) -> Tensor:
        cells = self.grid.locate(points)
        heights = self._heights[
            cells.squeeze(1) if self._index is None else self._index.find(cells)
        ]
        if points.is_cpu and not is_transformed() and all_finite(points):
            return heights
        return torch.where(points.isnan().any(1), math.nan, heights)

    def draw(self, count: int, dtype: torch.dtype, generator: torch.Generator | None) -> Tensor:
        if len(self.cells) == 0:
            raise ValueError("every point so far lay outside the range; there is nothing to sample")
        share = self._cumulative.new_empty(count).uniform_(generator=generator)
        rows = torch.searchsorted(self._cumulative / self._cumulative[-1], share, right=True)
        return self.grid.draw(self.cells[rows], dtype, generator)

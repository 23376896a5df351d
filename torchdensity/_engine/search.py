"""What the two searches, for the k nearest points and for all within a radius, give back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.problem import TAIL_TOLERANCE, Cloud, Trust


class Found(NamedTuple):
    """Both (..., M, k), nearest first."""

    distances: Tensor
    rows: Tensor


class Neighborhoods(NamedTuple):
    """Lists of any length, end to end: the first query's neighbours, then the second's."""

    distances: Tensor  # (pairs,)
    rows: Tensor  # (pairs,)
    counts: Tensor  # (..., M): the length of each list

    def owners(self) -> Tensor:
        """The query of each pair, counted across the batch."""
        return torch.repeat_interleave(self.counts.flatten(), output_size=len(self.rows))

    def without(self, dropped: Tensor) -> "Neighborhoods":
        ends = self.counts.flatten().cumsum(0)
        owners = torch.searchsorted(ends, dropped.nonzero()[:, 0], right=True)
        counts = self.counts - owners.bincount(minlength=len(ends)).view_as(self.counts)
        kept = ~dropped
        return Neighborhoods(self.distances[kept], self.rows[kept], counts)

    def in_order_of_distance(self) -> "Neighborhoods":
        order = self.distances.argsort()
        order = order[self.owners()[order].argsort(stable=True)]
        return self._replace(distances=self.distances[order], rows=self.rows[order])


class RadiusSearch(NamedTuple):
    """For each query, the points whose squared scaled distance is at most its ``reach``."""

    queries: Cloud
    points: Cloud
    scale: Tensor  # (B, D)
    reach: Tensor  # (B, M), finite

    def trust(self, roundoff: float) -> Trust:
        return Trust(roundoff / (0.3 * TAIL_TOLERANCE[self.scale.dtype]), 0.0, 0.0)


def merge_nearest(parts: Sequence[tuple[Tensor, Tensor]], k: int) -> Found:
    """The k smallest of several lists of distances and rows, in order."""
    distances, rows = (torch.cat(column, -1) for column in zip(*parts, strict=True))
    smallest, at = distances.topk(min(k, distances.shape[-1]), largest=False)
    return Found(smallest, rows.gather(-1, at))


def group_pairs(
    parts: Sequence[tuple[Tensor, Tensor, Tensor]], shape: Sequence[int]
) -> Neighborhoods:
    """From lists of distances, rows and owners in any order, for queries of this shape."""
    distances, rows, owners = (torch.cat(column) for column in zip(*parts, strict=True))
    order, counts = owners.argsort(stable=True), owners.new_zeros(tuple(shape))
    counts.view(-1).index_add_(0, owners, torch.ones_like(owners))
    return Neighborhoods(distances[order], rows[order], counts)

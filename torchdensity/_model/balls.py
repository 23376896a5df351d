"""The ball around a query that reaches its K-th neighbour: its radius, its contents and its volume."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.metric import Metric
from torchdensity._kernels.radial import log_sphere_area

# Queries (M, D), k and excluded rows (M,) -> distances and rows (M, k).
Searcher = Callable[[Tensor, int, Tensor | None], tuple[Tensor, Tensor]]
# Rows (M, k), and which of them are inside -> totals (M, ...).
Tally = Callable[[Tensor, Tensor], Tensor]


class Balls(NamedTuple):
    radius: Tensor  # (M, 1)
    edge: Tensor  # (M, 1): a row at that distance
    totals: Tensor  # (M, ...)

    def put(self, where: Tensor, others: "Balls") -> None:
        for part, other in zip(self, others, strict=True):
            part[where] = other


def count_rows(rows: Tensor, inside: Tensor) -> Tensor:
    return inside.sum(1)


def find_balls(
    search: Searcher, data: Tensor, query: Tensor, k: int, exclude: Tensor | None, tally: Tally
) -> Balls:
    """A ball of radius zero grows to the first distinct point, and then holds all rows that near."""
    distances, rows = search(query, k, exclude)
    everything = torch.ones_like(rows, dtype=torch.bool)
    balls = Balls(distances[:, -1:], rows[:, -1:], tally(rows, everything))
    if not len(empty := (balls.radius[:, 0] == 0).nonzero()[:, 0]):
        return balls

    def grow(points: Tensor, left_out: Tensor | None, k: int) -> Balls:
        available = len(data) - (left_out is not None)
        k = min(4 * k, available)
        distances, rows = search(points, k, left_out)
        first = (distances == 0).sum(1, keepdim=True).clamp_max(k - 1)
        radius = distances.gather(1, first)
        inside = distances <= radius * (1 + 8 * torch.finfo(radius.dtype).eps)
        grown = Balls(radius, rows.gather(1, first), tally(rows, inside))
        if k < available and (unsure := inside[:, -1]).any():
            grown.put(
                unsure, grow(points[unsure], None if left_out is None else left_out[unsure], k)
            )
        if (radius == 0).any():
            raise ValueError("all the (other) rows are equal, so no ball around them has a volume")
        return grown

    # Equal queries share one search; each then takes its own excluded row back out.
    points, copy_of = query.detach()[empty].unique(dim=0, return_inverse=True)
    balls.put(empty, Balls(*(part[copy_of] for part in grow(points, None, k))))
    if exclude is not None:
        own = exclude[empty, None]
        apart = (data[own[:, 0]] != query[empty]).any(1)
        balls.totals[empty] -= tally(own, ~apart[:, None])
        if len(other := empty[apart]):
            balls.put(other, grow(query[other], exclude[other], k))
    return balls


def log_volume_within(distance: Tensor, dim: int, metric: Metric) -> Tensor:
    """Of the metric's ball of that radius, or of the unit sphere's cap of that cosine distance."""
    if not metric.cosine:
        side = math.log(2) + math.lgamma(1 + 1 / metric.order)
        return dim * distance.log() + (dim * side - math.lgamma(1 + dim / metric.order))
    # The cap's share of the sphere is the incomplete beta function I_x(a, a), by its series below 1/2.
    a, x = (dim - 1) / 2, (distance / 2).clamp_max(1 - torch.finfo(distance.dtype).eps)
    small = torch.where(x <= 0.5, x, 1 - x)
    constant = math.lgamma(2 * a) - 2 * math.lgamma(a) - math.log(a)
    log_share = a * (small * (1 - small)).log() + _series(small, a).log() + constant
    return torch.where(x <= 0.5, log_share, (-log_share.exp()).log1p()) + log_sphere_area(dim)


@functools.cache
def _coefficients(a: float) -> np.ndarray:
    """(2a)_n / (a + 1)_n / 2^n, none of which is above 1, in the rows of a square."""
    size = math.isqrt(int(60 + 13 * math.sqrt(a))) + 1
    n = np.arange(1, size * size)
    return np.cumprod([1.0, *((2 * a + n - 1) / (2 * (a + n)))]).reshape(size, size)


def _powers(x: Tensor, count: int) -> Tensor:
    repeated = x[..., None].expand(*x.shape, count - 1)
    return torch.nn.functional.pad(repeated, (1, 0), value=1.0).cumprod(-1)


def _series(x: Tensor, a: float) -> Tensor:
    """The sum over n of x^n (2a)_n / (a + 1)_n, in a few operations whatever its length."""
    square = torch.from_numpy(_coefficients(a)).to(x.dtype).to(x.device)
    low, high = _powers(2 * x, len(square)), _powers((2 * x) ** len(square), len(square))
    return ((high @ square) * low).sum(-1)

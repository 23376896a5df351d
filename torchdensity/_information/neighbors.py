"""Densities from nearest neighbours, with weights that fade to nothing at the farthest.

The fading makes an estimate continuous in the points, and lets no close pair dominate its gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.nearest import nearest
from torchdensity._information.sample import Sample
from torchdensity._runtime.upstream import in_forward_mode, is_transformed

NEIGHBORS = 10
# In standardised columns: padding lies this far out, and no neighbourhood is narrower than this.
_FAR, _LEAST_SQUARE = 1e6, 1e-10


class Near(NamedTuple):
    """Each query's neighbours, (B, M, k), nearest first."""

    rows: Tensor
    squares: Tensor  # of distances
    shares: Tensor | None  # None if all weigh the same; zero for padding

    def nearest(self, k: int) -> "Near":
        shares = None if self.shares is None else self.shares[..., :k]
        return Near(self.rows[..., :k], self.squares[..., :k], shares)

    def faded(self, power: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The neighbours' weights, and the squared radius (B, M, 1) at which they reach zero."""
        if self.shares is None:
            squares, radius = self.squares, self.squares[..., -1:] + _LEAST_SQUARE
        else:
            squares = self.squares * (self.shares > 0)
            radius = squares.amax(2, keepdim=True) + _LEAST_SQUARE
        ratios = (squares + _LEAST_SQUARE / 2) / radius
        weights = 1 - (ratios if power is None else ratios**power)
        return weights if self.shares is None else weights * self.shares, radius


def find(
    query: Tensor, own: Tensor | None, data: Tensor, sample: Sample, k: int = NEIGHBORS
) -> Near:
    """Among (B, D, N) columns that describe ``sample``, leaving out the rows ``own`` (B, M)."""
    moving = query.requires_grad or data.requires_grad or is_transformed() or in_forward_mode()
    # Single precision finds the neighbours; only gradients need their distances again.
    dtype = sample.dtype if moving else torch.float32
    points = sample.padded(data, _FAR).mT.to(dtype).contiguous()
    queries = points if query is data else query.mT.to(dtype).contiguous()
    batch, count, dim = points.shape
    fixed = points.detach().float().nan_to_num(0.0, 0.0, 0.0)
    asked = fixed if query is data else queries.detach().float().nan_to_num(0.0, 0.0, 0.0)
    distances, rows = nearest(asked, fixed, min(k, count - 1), own, False, True)
    if sample.even and not moving:
        return Near(rows, distances * distances, None)
    flat = (rows + torch.arange(batch, device=rows.device)[:, None, None] * count).flatten()
    if moving:
        chosen = points.flatten(0, 1).index_select(0, flat).reshape(*rows.shape, dim)
        differences = chosen - queries[:, :, None]
        squares = (differences * differences).sum(3)
    else:
        squares = distances * distances
    if sample.even:
        return Near(rows, squares, None)
    shares = (sample.shares * sample.rows).to(dtype).flatten()
    # Without its padding, a short sample would have had no more neighbours than these.
    allowed = sample.places[: rows.shape[2]] < sample.rows - 1
    return Near(rows, squares, shares.index_select(0, flat).reshape(rows.shape) * allowed)


def among_themselves(columns: Tensor, sample: Sample, k: int = NEIGHBORS) -> Near:
    return find(columns, sample.places.expand(len(columns), -1), columns, sample, k)


def standard_error(dim: Tensor, size: Tensor) -> Tensor:
    """Of a mean ``log_density`` over whitened normal rows, as measured by simulation."""
    return ((0.07 + dim * (0.012 + 0.0016 * dim)) / size).sqrt()


def log_density(near: Near, dim: Tensor, sample: Sample) -> Tensor:
    """(B, 1, M), up to a constant that follows only the dimension (B, 1, 1) and the count."""
    weights, radius = near.faded()
    # A little mass is assumed, so that neighbours all at one distance still give a density.
    mass = weights.sum(2, keepdim=True) + (0.5 / (dim + 2)).to(radius.dtype)
    logs = mass.log() - radius.log() * (dim / 2).to(radius.dtype)
    # The log of an uneven sum falls short by about half its relative variance.
    logs = logs + (weights * weights).sum(2, keepdim=True) / (2 * mass * mass)
    return logs.mT.to(sample.shares.dtype)

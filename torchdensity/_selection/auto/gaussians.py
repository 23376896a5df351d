"""Many Gaussians at many points by one matrix product, and what walls leave of a Gaussian."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

LOG_TWO_PI = math.log(2 * math.pi)
_CHUNK_ELEMENTS = 2**21


class Box(NamedTuple):
    low: Tensor  # (D,), infinite where there is no wall
    high: Tensor

    @property
    def walled(self) -> list[int]:
        return (self.low.isfinite() | self.high.isfinite()).nonzero()[:, 0].tolist()

    def outside(self, points: Tensor) -> Tensor:
        return ((points < self.low) | (points > self.high)).any(-1)


@functools.cache
def _pairs(dim: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The lower triangle: rows, columns, each entry's share in -x'Px / 2, and the way back."""
    rows, columns = torch.tril_indices(dim, dim, device="cpu")
    places = rows.new_empty(dim, dim)
    places[rows, columns] = places[columns, rows] = torch.arange(len(rows), device="cpu")
    return rows, columns, torch.where(rows == columns, -0.5, -1.0).double(), places


def monomials(points: Tensor) -> Tensor:
    """(P, N): 1, the coordinates and their products. A Gaussian's logarithm is linear in these."""
    rows, columns, *_ = _pairs(points.shape[1])
    each = points.T.contiguous()
    return torch.cat([torch.ones_like(each[:1]), each, each[rows] * each[columns]])


def moments(sums: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Totals, means and covariances from weighted sums (..., P) of the monomials."""
    averages = sums / sums[..., :1].clamp_min(1e-200)
    means = averages[..., 1 : 1 + dim]
    products = averages[..., 1 + dim :][..., _pairs(dim)[3]]
    return sums[..., 0], means, products - means[..., None] * means[..., None, :]


def inverse_of(factors: Tensor) -> Tensor:
    identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
    return torch.linalg.solve_triangular(factors, identity, upper=False)


def coefficients(log_weights: Tensor, means: Tensor, factors: Tensor) -> Tensor:
    """(..., P): times the monomials, these give each weighted Gaussian's logarithm."""
    dim, inverse = means.shape[-1], inverse_of(factors)
    rows, columns, shares, _ = _pairs(dim)
    precisions = inverse.mT @ inverse
    linear = (precisions * means[..., None, :]).sum(-1)
    volume = factors.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    constant = log_weights - volume - ((linear * means).sum(-1) + dim * LOG_TWO_PI) / 2
    return torch.cat([constant[..., None], linear, precisions[..., rows, columns] * shares], -1)


def transform(matrices: Tensor, index: Tensor, vectors: Tensor) -> Tensor:
    """Each of the vectors (K, D) times its own one of the (G, D, D) matrices."""
    if len(matrices) == 1:
        return vectors @ matrices[0].T
    if vectors.shape[1] <= 3:
        columns = enumerate(vectors.unbind(1))
        terms = (matrices[..., j].index_select(0, index).mul_(v[:, None]) for j, v in columns)
        return functools.reduce(Tensor.add_, terms)
    size = max(1, _CHUNK_ELEMENTS // matrices[0].numel())
    parts = zip(index.split(size), vectors.split(size), strict=True)
    return torch.cat([torch.einsum("kij,kj->ki", matrices[i], v) for i, v in parts])


def log_normal_mass(low: Tensor, high: Tensor) -> Tensor:
    near, far = torch.minimum(high, -low), torch.minimum(low, -high)
    upper = torch.special.log_ndtr(near)
    return upper + (-(torch.special.log_ndtr(far) - upper).expm1()).log()


def truncate(means: Tensor, covariances: Tensor, box: Box) -> tuple[Tensor, Tensor, Tensor]:
    """The log mass inside the box, and the mean and covariance there.

    Walls are applied one axis at a time, each to the Gaussian that matches what the last one left.
    That is exact for one walled axis, or for independent ones.
    """
    log_mass = torch.zeros_like(means[..., 0])
    for axis in box.walled:
        deviation = covariances[..., axis, axis].sqrt()
        low, high = (((end[axis] - means[..., axis]) / deviation).clamp(-1e3, 1e3) for end in box)
        kept = log_normal_mass(low, high)
        at_low, at_high = ((-(end.square() + LOG_TWO_PI) / 2 - kept).exp() for end in (low, high))
        move = at_low - at_high
        loss = (move.square() + high * at_high - low * at_low).clamp(0, 1 - 1e-6)
        along = covariances[..., axis] / deviation[..., None]
        means, log_mass = means + along * move[..., None], log_mass + kept
        covariances = covariances - loss[..., None, None] * along[..., None] * along[..., None, :]
    return log_mass, means, covariances

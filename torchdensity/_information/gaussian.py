"""Gaussian fits to standardised columns."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._information.sample import Sample
from torchdensity._information.tables import normal


class Gaussian(NamedTuple):
    mean: Tensor  # (B, D, 1)
    factor: Tensor  # (B, D, D), lower triangular

    @staticmethod
    def of(columns: Tensor, sample: Sample) -> "Gaussian":
        mean = sample.mean(columns)
        return Gaussian(mean, factorise(sample.covariance(columns - mean), sample))

    @property
    def volume(self) -> Tensor:
        """Its entropy (B, 1, 1), up to a constant."""
        return self.factor.diagonal(dim1=1, dim2=2).log().sum(1)[:, None, None]

    def volume_along(self, axes: Tensor) -> Tensor:
        """Without the constant columns, which (B, D, 1) marks False."""
        return (self.factor.diagonal(dim1=1, dim2=2).log()[..., None] * axes).sum(1, keepdim=True)

    def whiten(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, columns - self.mean, upper=False)


def standard_twin(
    sample: Sample, width: int, varies: Tensor | None = None, which: int = 0
) -> Tensor:
    """(B, width, N) normal draws whose weighted mean is exactly 0 and whose covariance is exactly 1."""
    draws = normal((which + 1) * width, sample.shares.shape[2], sample.shares.device)[None, -width:]
    draws = draws.expand(len(sample.shares), -1, -1) if varies is None else draws * varies
    return Gaussian.of(draws, sample).whiten(draws)


def lost_volume(size: Tensor, dim: Tensor, width: int) -> Tensor:
    """By how much a fit's volume falls short on average, under Wishart's law."""
    axes, size = torch.arange(width, device=dim.device), size.maximum(dim + 3)
    terms = (size / 2).log() - ((size - 1 - axes).clamp_min(1) / 2).digamma()
    return (terms * (axes < dim)).sum(2, keepdim=True) / 2


def factorise(covariance: Tensor, sample: Sample) -> Tensor:
    """With a ridge that matters only for flat samples, and those of barely more rows than columns."""
    dim, least = covariance.shape[2], 1e-8 if covariance.dtype == torch.float64 else 1e-5
    ridge = (1 - sample.size / (2 * dim + 2)).clamp_min(0).square() + least
    identity = torch.eye(dim, dtype=covariance.dtype, device=covariance.device)
    return torch.linalg.cholesky_ex(covariance + ridge * identity).L

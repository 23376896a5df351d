"""Gaussian fits to standardised columns."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._information.sample import Sample
from torchdensity._information.tables import normal


def is_short(size: Tensor, width: int) -> Tensor:
    """Whether so many rows are too few to fit a whole covariance."""
    return size < _enough(width) - 0.5


def _enough(width: int) -> int:
    return 2 * width + 2


class Gaussian(NamedTuple):
    mean: Tensor  # (B, D, 1)
    factor: Tensor  # (B, D, D), lower triangular

    @staticmethod
    def of(columns: Tensor, sample: Sample, diagonal: Tensor | None = None) -> "Gaussian":
        """With no correlations where ``diagonal`` (B, 1, 1) is set; left out, short samples get a ridge."""
        mean, width = sample.mean(columns), columns.shape[1]
        covariance = sample.covariance(columns - mean)
        identity = torch.eye(width, dtype=columns.dtype, device=columns.device)
        ridge: Tensor | float = 1e-8 if columns.dtype == torch.float64 else 1e-5
        if diagonal is None:
            ridge = ridge + (1 - sample.size / _enough(width)).clamp_min(0).square()
        else:
            covariance = torch.where(diagonal, covariance * identity, covariance)
        return Gaussian(mean, torch.linalg.cholesky_ex(covariance + ridge * identity).L)

    @property
    def volume(self) -> Tensor:
        """Its entropy (B, 1, 1), up to a constant."""
        return self.factor.diagonal(dim1=1, dim2=2).log().sum(1)[:, None, None]

    def volume_along(self, axes: Tensor) -> Tensor:
        """Without the constant columns, which (B, D, 1) marks False."""
        return (self.factor.diagonal(dim1=1, dim2=2).log()[..., None] * axes).sum(1, keepdim=True)

    def whiten(self, columns: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor, columns - self.mean, upper=False)


def standard_twin(sample: Sample, varies: Tensor, diagonal: Tensor, which: int = 0) -> Tensor:
    """Normal draws along the axes that ``varies`` (B, D, 1) marks, whose own fit is the standard one."""
    width, rows = varies.shape[1], sample.shares.shape[2]
    draws = normal((which + 1) * width, rows, varies.device)[-width:] * varies
    return Gaussian.of(draws, sample, diagonal).whiten(draws)


def lost_volume(size: Tensor, dim: Tensor, width: int, diagonal: Tensor) -> Tensor:
    """By how much a fit's volume falls short on average, under Wishart's law."""
    axes = torch.arange(width, device=dim.device)
    terms = (size / 2).log() - ((size - 1 - axes * ~diagonal).clamp_min(1) / 2).digamma()
    return (terms * (axes < dim)).sum(2, keepdim=True) / 2

"""Smooth pictures of the one- and two-column marginals of a large weighted sample.

A corner plot needs dozens of densities, each only as fine as its panel. So the rows are counted on
the panel's grid once, and every bandwidth is tried on those counts.
"""

import numpy as np
import torch
from torch import Tensor

from torchdensity.plot.style import Array

CELLS = 120
_PADDED = 160  # room for a kernel to leave the grid without coming round again
_WIDEST = 13.0  # in cells: a third of the padding
_NARROWEST = 0.7
_STRETCHES = 64
_MULTIPLES = 1.5 * 0.68 ** np.arange(8)


def halves(weights: Array) -> Array:
    """0 or 1 for each row, in alternate stretches, since a chain's neighbouring rows are alike."""
    before = weights.cumsum() - weights / 2
    return (before * (min(_STRETCHES, len(weights)) / weights.sum())).astype(int) % 2


class _Smoother:
    """Gaussian kernels with covariances (K, D, D), in cells, on a grid whose edges are walls."""

    def __init__(self, covariances: Array) -> None:
        self._dim = dim = covariances.shape[1]
        self._axes = tuple(range(-dim, 0))
        offsets = np.fft.fftfreq(_PADDED, 1 / _PADDED)
        steps = torch.tensor(np.stack(np.meshgrid(*[offsets] * dim, indexing="ij"), -1)).float()
        products = (steps[..., :, None] * steps[..., None, :]).flatten(-2)
        precisions = torch.tensor(np.linalg.inv(covariances)).float().flatten(1)
        kernels = (-0.5 * products @ precisions.T).movedim(-1, 0).clamp_min(-60).exp()
        self._spectra = torch.fft.rfftn(kernels.contiguous(), dim=self._axes).real[:, None]
        self._inside = self._blur(torch.ones((CELLS,) * dim, device="cpu"))

    def _blur(self, values: Tensor) -> Tensor:
        shape = (_PADDED,) * self._dim
        spectra = torch.fft.rfftn(values, shape, self._axes) * self._spectra
        return torch.fft.irfftn(spectra, shape, self._axes)[(..., *[slice(CELLS)] * self._dim)]

    def __call__(self, shares: Tensor) -> Tensor:
        """(H, *grid) -> (K, H, *grid). Smoothing the ratio to a first estimate undoes most of its
        bias: the flattened peaks, and the slope lost at a wall."""
        first = (self._blur(shares) / self._inside).clamp_min(1e-5 * shares.max())
        second = first * (self._blur(shares / first) / self._inside).clamp_min(0)
        return second / second.sum(self._axes, keepdim=True).clamp_min(1e-30)


def _candidates(shares: Array, effective_rows: float) -> Array:
    """Covariances from wide to narrow, shaped like the sample's and also without its tilt."""
    dim = shares.ndim
    places = np.indices(shares.shape).reshape(dim, -1)
    spread = np.atleast_2d(np.cov(places, aweights=shares.ravel(), bias=True))
    untilted = np.diag(spread.diagonal())
    tilted = np.abs(spread - untilted).max() > 0.3 * np.sqrt(spread.diagonal().prod())
    scales = (_MULTIPLES * effective_rows ** (-1 / (dim + 8)))[:, None, None] ** 2
    every = np.concatenate(
        [scales * spread, scales[2:] * untilted] if tilted else [scales * spread]
    )
    variances, turns = np.linalg.eigh(every)
    variances = variances.clip(_NARROWEST**2, _WIDEST**2)
    return np.unique((turns * variances[:, None]) @ turns.swapaxes(1, 2), axis=0)


def smoothed(cells: list[Array], weights: Array, half: Array) -> Array:
    """The share of the weight in each cell of a 1-D or 2-D grid, given each row's cell on each axis.

    A cell of ``CELLS`` is off the grid. The kernel is the one with which each half of the sample best
    predicts the other, with noise counted a little extra so that contours come out calm.
    """
    shape = (2, *[CELLS + 1] * len(cells))
    index = np.ravel_multi_index((half, *cells), shape)
    counts = np.bincount(index, weights, np.prod(shape)).reshape(shape)
    counts = counts[(..., *[slice(CELLS)] * len(cells))]
    if (total := counts.sum()) == 0:
        return counts[0]
    covariances = _candidates(counts.sum(0), weights.sum() ** 2 / np.square(weights).sum())
    shares = torch.tensor(counts).flatten(1)
    shares = (shares / shares.sum(1, keepdim=True).clamp_min(1e-300)).float()
    fits = _Smoother(covariances)(shares.reshape(counts.shape)).flatten(2)
    errors = (fits * (fits - 2 * shares.flip(0))).sum((1, 2))
    noise = (fits[:, 0] - fits[:, 1]).square().sum(1)
    best = int((errors + noise).nan_to_num(np.inf).argmin())
    whole = torch.tensor(counts.sum(0, keepdims=True) / total).float()
    return _Smoother(covariances[best, None])(whole)[0, 0].double().numpy() * total / weights.sum()

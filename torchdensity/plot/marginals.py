"""Smooth pictures of the one- and two-column marginals of a large weighted sample.

A corner plot needs dozens of densities, each only as fine as its panel. So the rows are counted on
the panel's grid once, and every bandwidth is tried on those counts. The grid's edges are walls.
Smoothing the counts' ratio to a first estimate then undoes most of that estimate's bias.
"""

import numpy as np
import torch
from torch import Tensor

from torchdensity.plot.style import Array

CELLS = 120
_PADDED = (160, 160)  # room for a kernel to leave the grid without coming round again
_WIDEST = 13.0  # in cells, on a plane: a third of the padding
_NARROWEST = 0.7
_STRETCHES = 64
# Three ways to split four quarters in two; each half is followed by the other.
_HALVES = np.array(
    [[1, 0, 1, 0], [0, 1, 0, 1], [1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 1], [0, 1, 1, 0]]
)


def quarters(weights: Array) -> Array:
    """0 to 3 for each row, in stretches that take turns, since a chain's neighbouring rows are alike."""
    before = weights.cumsum() - weights / 2
    return (before * (min(_STRETCHES, len(weights)) / weights.sum())).astype(int) % 4


def _on_a_line(shares: Tensor, spread: Array, rows: float) -> Tensor:
    """(H, CELLS) -> (K, H, CELLS), for K widths. The first estimate follows the slope at a wall."""
    widths = np.sqrt(spread[0, 0]) * rows ** (-1 / 9) * 3 * 0.8 ** np.arange(20)
    cells = torch.arange(CELLS, dtype=shares.dtype, device="cpu")
    steps = (cells[:, None] - cells) / torch.from_numpy(widths.clip(_NARROWEST)).float()[
        :, None, None
    ]
    kernels = (-0.5 * steps.square()).clamp_min(-60).exp()
    kernels /= kernels.sum(1, keepdim=True)
    lean, square = ((kernels * steps**power).sum(1, keepdim=True) for power in (1, 2))
    level = (shares @ kernels).clamp_min(1e-5 * shares.max())
    sloped = shares @ (kernels * (square - lean * steps) / (square - lean.square()))
    fit = level * (sloped / level - 1).clamp(max=4).exp()
    for _ in range(2):
        fit = fit.clamp_min(1e-5 * shares.max())
        fit = fit * ((shares / fit) @ kernels)
    return fit


def _on_a_plane(shares: Tensor, spread: Array, rows: float) -> Tensor:
    """(H, CELLS, CELLS) -> (K, H, CELLS, CELLS), for kernels shaped like the sample, or upright."""
    upright = np.diag(spread.diagonal())
    tilted = abs(spread[0, 1]) > 0.3 * np.sqrt(spread.diagonal().prod())
    scales = (rows ** (-1 / 10) * 1.5 * 0.68 ** np.arange(8))[:, None, None] ** 2
    variances, turns = np.linalg.eigh(
        [*scales * spread, *scales[2:] * upright][: None if tilted else 8]
    )
    precisions = turns / variances.clip(_NARROWEST**2, _WIDEST**2)[:, None] @ turns.swapaxes(1, 2)
    a, b, _, c = (
        torch.from_numpy(np.unique(precisions, axis=0)).float().reshape(-1, 4, 1, 1).unbind(1)
    )
    x = torch.fft.fftfreq(_PADDED[0], 1 / _PADDED[0], dtype=shares.dtype, device="cpu")
    kernels = (
        (-0.5 * (a * x[:, None] ** 2 + 2 * b * x[:, None] * x + c * x**2)).clamp_min(-60).exp()
    )
    spectra = torch.fft.rfft2(kernels).real[:, None]

    def blurred(values: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(values, _PADDED) * spectra)[..., :CELLS, :CELLS]

    inside = blurred(torch.ones_like(shares[0]))
    first = (blurred(shares) / inside).clamp_min(1e-5 * shares.max())
    return first * (blurred(shares / first) / inside).clamp_min(0)


def smoothed(cells: list[Array], weights: Array, quarter: Array) -> Array:
    """The share of the weight in each cell of a 1-D or 2-D grid, given each row's cell on each axis.

    A cell of ``CELLS`` is off the grid. The kernel is the one with which half of the sample best
    predicts the other half, with noise counted a little extra so that contours come out calm.
    """
    dim = len(cells)
    shape = (4, *[CELLS + 1] * dim)
    index = np.ravel_multi_index((quarter, *cells), shape)
    counts = np.bincount(index, weights, np.prod(shape)).reshape(shape)
    counts = counts[:, :CELLS] if dim == 1 else counts[:, :CELLS, :CELLS]
    if (total := counts.sum()) == 0:
        return counts[0]
    # A plane has cells enough for one split to be a steady judge.
    parts = np.vstack([np.ones(4), _HALVES[: 6 if dim == 1 else 2]]) @ counts.reshape(4, -1)
    shares = torch.from_numpy(parts / parts.sum(1, keepdims=True).clip(1e-300)).float()
    places = np.indices(counts.shape[1:]).reshape(dim, -1)
    spread = np.atleast_2d(np.cov(places, aweights=parts[0], bias=True))
    rows = weights.sum() ** 2 / np.square(weights).sum()
    smooth = _on_a_line if dim == 1 else _on_a_plane
    fits = smooth(shares.reshape(-1, *counts.shape[1:]), spread, rows).flatten(2)
    fits /= fits.sum(2, keepdim=True).clamp_min(1e-30)
    one, other = fits[:, 1::2], fits[:, 2::2]
    errors = one * (one - 2 * shares[2::2]) + other * (other - 2 * shares[1::2])
    best = (errors + dim / 2 * (one - other).square()).sum((1, 2)).argmin()
    return fits[best, 0].reshape(counts.shape[1:]).double().numpy() * total / weights.sum()

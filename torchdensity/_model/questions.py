"""Probabilities, quantiles and levels of a fitted density, in the data's coordinates."""

import math

import torch
from torch import Tensor

from torchdensity._model import probability, quantiles
from torchdensity._model.density import Density
from torchdensity._model.folded import FoldedMixture
from torchdensity._model.mixture import Mixture
from torchdensity._runtime.tensors import cast, in_ascending_order

_FEWEST_SAMPLES, _MOST_SAMPLES = 2**15, 2**17
_AFFORDABLE_WORK = 5e10


def _share_inside(density: Density) -> Tensor:
    mixture = density.mixture
    assert mixture.inside is not None
    return mixture.inside[0] @ probability.wide_parts(mixture)[1]


def box_probability(density: Density, low: Tensor, high: Tensor) -> Tensor:
    """Of boxes (M, D), in the widest float type."""
    low, high = density.warped(low), density.warped(high)
    if not density.parts.cut:
        return probability.box_probability(density.mixture, low, high)
    assert density.walls is not None
    low, high = low.clamp(*density.walls), high.clamp(*density.walls)
    value = probability.box_probability(density.mixture, low, high) / _share_inside(density)
    whole = ((low == density.walls[0]) & (high == density.walls[1])).all(1)
    return value.clamp_max(1).masked_fill(whole & (not density.space.periodic), 1.0)


def _limits(density: Density) -> tuple[float, float] | None:
    if density.walls is None or not density.parts.cut:
        return None
    return float(density.walls[0, 0]), float(density.walls[1, 0])


def cdf(density: Density, x: Tensor) -> Tensor:
    """Of a one-dimensional density, at (M,)."""
    function = quantiles.distribution_function(density.mixture, len(x), _limits(density))
    return function.cdf(density.warped(x[:, None])[:, 0])


def icdf(density: Density, shares: Tensor) -> Tensor:
    mixture = density.mixture
    found = quantiles.quantiles(mixture, shares.to(mixture.wide), _limits(density))
    infinite = found.isinf()
    finite = density.unwarped(found.masked_fill(infinite, 0.0)[:, None])[:, 0]
    return torch.where(infinite, found, finite)


def _evenly_spread(mixture: Mixture, size: int, seed: int) -> Tensor:
    """Samples from Sobol points, whose shares of a region err several times less than random ones."""
    centres, shares, _ = probability.wide_parts(mixture)
    engine = torch.quasirandom.SobolEngine(1 + centres.shape[1], scramble=True, seed=seed % 2**63)
    cube = engine.draw(size, dtype=torch.float32).clamp_(1e-7, 1 - 1e-7).to(centres.device)
    rows = (cube[:, 0] * (len(centres) if mixture.weights is None else size)).long()
    if mixture.weights is not None:
        # Each of ``size`` equal strata holds one point, which sorts them, and that speeds the search.
        ordered = shares.new_zeros(size).index_copy_(0, rows, cube[:, 0].to(shares))
        rows = torch.searchsorted(shares.cumsum(0)[:-1], ordered, right=True)[rows]
    noise, scales = cube.mul_(2).sub_(1).erfinv_()[:, 1:] * math.sqrt(2), mixture.bandwidth.scales
    noise = noise if scales is None else noise * scales[0, rows, None]
    return mixture.fold(
        centres.index_select(0, rows) + mixture.bandwidth.unwhiten(noise[None].to(centres))[0]
    )


def sampled_levels(density: Density, seed: int) -> Tensor:
    """The log densities of seeded samples, highest first; as many as a few seconds allow."""
    mixture = density.mixture
    _, count, dim = mixture.centres.shape
    each_pair = dim + 8 if mixture.bandwidth.local is None else 8 + dim * min(dim, 40) / 2
    affordable = min(_AFFORDABLE_WORK / (count * each_pair), 2**24 / dim)
    if dim <= 2 and mixture.kernel == "gaussian":
        affordable = _MOST_SAMPLES
    size = 2 ** int(math.log2(max(_FEWEST_SAMPLES, min(_MOST_SAMPLES, affordable))))
    if (
        type(mixture) in (Mixture, FoldedMixture)
        and mixture.kernel == "gaussian"
        and type(density) is Density
        and not density.parts.cut
        and dim <= 8
    ):
        samples = cast(density.unwarped(_evenly_spread(mixture, size, seed)), density.dtype)
    else:
        samples = density.draw(size, torch.Generator(mixture.centres.device).manual_seed(seed))
    return in_ascending_order(density.log_prob(samples[None])[0]).flip(0)
